"""What `scanpy.pp.pca` puts into an AnnData beside the scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.core.arrays import Array
from streampca.core.model.data import Model, axis_shares, axis_variances, input_record, widened
from streampca.core.model.loadings import loadings


@dataclass(frozen=True, eq=False)
class Annotation:
    """Entries for an AnnData's `var`, `varm` and `uns`."""

    var: dict[str, Array]
    varm: dict[str, Array]
    uns: dict[str, Any]

    @classmethod
    def of(cls, model: Model, places: Array | None, genes: int) -> "Annotation":
        """Describe a model whose columns have these `places` among so many genes, if any."""
        dataset, axes = str(input_record(model).dataset or "").strip("/"), loadings(model)
        is_ranked, mask = bool(model.options.get("top_variable")), model.options.get("column_mask")
        mask = "highly_variable" if is_ranked else mask and mask.rpartition("/")[2]
        params = {
            "zero_center": bool(model.options["center"]),
            "use_highly_variable": mask == "highly_variable" and places is not None,
            "mask_var": None if places is None else mask,
        }
        summary: dict[str, Any] = {
            "params": params,
            "variance": axis_variances(model).copy(),
            "variance_ratio": axis_shares(model),
        }
        for kind, key in (("obsm/", "obsm"), ("layers/", "layer")):
            if dataset.startswith(kind):
                params[key] = dataset.removeprefix(kind)
        if places is None:
            return cls({}, {}, {"pca": summary | {"components": axes}})
        var = {mask: np.isin(np.arange(genes), places)} if mask else {}
        return cls(var, {"PCs": np.array(widened(axes, places, genes))}, {"pca": summary})


def is_of_genes(model: Model) -> bool:
    """Tell whether a model's columns can be genes, as those of an embedding cannot."""
    return not str(input_record(model).dataset or "").strip("/").startswith("obsm/")
