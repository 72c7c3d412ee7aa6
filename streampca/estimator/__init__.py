"""The scikit-learn estimators. Importing them imports scikit-learn."""

from typing import Any

from streampca.errors import missing_extra

try:
    import sklearn  # noqa: F401
except ImportError:

    class _Absent:
        """Stand-in for an estimator, so that `from streampca import *` needs no extra."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            raise missing_extra("The estimator", "sklearn")

    PCA: Any = _Absent
    IncrementalPCA: Any = _Absent
    TruncatedSVD: Any = _Absent
else:
    from streampca.estimator.pca import PCA, IncrementalPCA
    from streampca.estimator.svd import TruncatedSVD

__all__ = ["PCA", "IncrementalPCA", "TruncatedSVD"]
