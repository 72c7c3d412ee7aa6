"""`TruncatedSVD`, against scikit-learn's."""

import numpy as np
import pytest
import scipy.sparse
import sklearn.decomposition

from streampca import TruncatedSVD
from tests.helpers import assert_close, sample, write_hdf5

pytestmark = pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")


@pytest.mark.parametrize("shape", [(200, 30), (30, 200), (1200, 1100)])
@pytest.mark.parametrize(
    "make", [np.asarray, scipy.sparse.csr_array, lambda x: write_hdf5("x.h5", x)]
)
def test_it_matches_scikit_learns(shape, make):
    data = sample(*shape).clip(0)
    theirs = sklearn.decomposition.TruncatedSVD(3, algorithm="arpack", random_state=0).fit(data)
    ours = TruncatedSVD(3).fit(given := make(data))
    for name in ("singular_values_", "explained_variance_", "explained_variance_ratio_"):
        assert_close(getattr(ours, name), getattr(theirs, name), rtol=1e-9)
    assert_close(ours.components_, theirs.components_, atol=1e-9)
    assert_close(scores := ours.transform(given), theirs.transform(data), atol=1e-9)
    assert_close(ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-9)
    assert list(ours.get_feature_names_out()) == list(theirs.get_feature_names_out())
