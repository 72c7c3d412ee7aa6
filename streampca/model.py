"""The public `Model`: the data of `core`, with the methods that read rows or write files."""

from dataclasses import fields, replace
from typing import Any, Literal, Unpack, overload

import numpy as np

from streampca.core.arrays import Floats
from streampca.core.kernels.libraries import load_scipy
from streampca.core.model import data
from streampca.core.model.data import projection, widened
from streampca.core.model.diagnostics import Contributions, Diagnostics
from streampca.core.model.loadings import flipped, loadings
from streampca.credentials import StorageOptions
from streampca.errors import InputError
from streampca.fitting.provenance import model_notes
from streampca.io.writers.model_file import save_model
from streampca.options.keywords import InMemoryKeywords
from streampca.options.parsing import called_from_python, parse_options, taking_options_of
from streampca.options.readers import PathLike
from streampca.options.table import IN_MEMORY, LoadingScale
from streampca.verbs import in_memory
from streampca.verbs.summaries import Record, model_record

load_scipy()  # now, since in Python a budget is for what the call adds


class Model(data.Model):
    """Principal components, from `streampca.fit`, `reduce`, `merge` or `load`.

    With k components of n columns, the scores of a row x are `components @ ((x − mean) / scale)`,
    divided by `sqrt(explained_variance)` if the model whitens. There x has been through the steps
    that `options` records, such as `log1p`, and any `column_weights` multiply the scaled columns.

    Attributes
    ----------
    components : ndarray of shape (k, n)
        Orthonormal rows, by falling variance. The largest entry of each is positive, except in a
        nightly job, whose signs follow its previous model.
    explained_variance, explained_variance_ratio : ndarray of shape (k,)
        The variance along each component, and its share of `total_variance`.
    mean, mean_remainder : ndarray of shape (n,)
        What is subtracted from each row (zeros without centring), and its rounding error.
    scale : ndarray of shape (n,)
        What each column is divided by: ones unless standardised.
    column_index : ndarray of shape (n,)
        The positions of the n columns used among the input's `input_columns`.
    column_names : tuple of n str, or None
        Their names, where the input had any.
    column_weights : ndarray of shape (n,), or None
        What each centred, scaled column is multiplied by.
    rows, rows_dropped, rows_masked : int
        Rows fitted, rows left out for missing values, and those masked or given a weight of 0.
    residuals : ndarray of shape (k,), or None
        From the iterative solver, each component's ‖Cv − λv‖ / λ₁.
    rotation : ndarray of shape (k, k), or None
        From a nightly job with `align = "rotate"`. The scores are multiplied by it last.
    varimax : ndarray of shape (k, k), or None
        With `rotate="varimax"`, the orthogonal matrix that the whitened scores are multiplied by.
    rotated_variance : ndarray of shape (k,), or None
        The variance that each of those scores stands for, and has unless the model whitens.
    spectrum : ndarray
        The variances along all min(rows, n) components, kept or not, as far as they are known.
    sampling_error, separation, separated : ndarray of shape (k,)
        North's rule: each variance's standard error, the gap to its nearest neighbour in those
        units, and whether that is over 1.
    rounding_floor : float
        Variances no larger than this are rounding noise. Whitening gives such components zeros.
    options, inputs, notes, version
        The options of the fit, the files that it read, its warnings, and streampca's version.
    moments : Moments or None
        The state from which `streampca.merge` can solve again.

    Examples
    --------
    >>> model = streampca.fit("data.h5", n_components=0.5)
    >>> bool(model.explained_variance_ratio.sum() >= 0.5), model.mean.shape
    (True, (64,))
    """

    @property
    def id(self) -> str:
        """Digest of all that decides the scores. Files of scores carry it."""
        return data.id_of(self)  # afresh, since users change arrays in place

    @property
    def summary(self) -> Record:
        """What `--json` prints of the job that made the model, or of the model alone if loaded."""
        if summary := vars(self).get("_summary"):
            return summary  # type: ignore[no-any-return]
        facts = [str(each) for each in model_notes(self) if each not in self.notes]
        return model_record(self) | {"notes": facts, "warnings": list(self.notes)}

    @taking_options_of(IN_MEMORY)
    def transform(
        self, rows: Any, *, labelled: bool = False, **options: Unpack[InMemoryKeywords]
    ) -> Any:
        """Return the scores of `rows`, lazily if those are lazy.

        Parameters
        ----------
        rows
            Any input of `streampca.fit`. It is read as the model's input was, and its columns are
            matched by name where both have names.
        labelled : bool
            Return the same kind of object as `rows`, such as a frame, with its labels.

        Returns
        -------
        float64 array of shape (m, k)
            Or a Dask array for anything on Dask, a `LazyFrame` for one, and a `RecordBatchReader`
            for any other lazy frame.

        Examples
        --------
        >>> streampca.load("model.h5").transform("new.h5", memory="200MB", workers=2).shape
        (300, 8)
        """
        return in_memory.transform(self, rows, options, labelled)

    @called_from_python
    def inverse_transform(
        self,
        scores: Any,
        *,
        labelled: bool = False,
        n_components: float | None = None,
        center_by: Any = None,
        regress_out: Any = None,
        memory: float | str | None = None,
        workers: int | None = None,
        storage_options: StorageOptions | None = None,
    ) -> Any:
        """Return the rows that `scores` stand for, lazily if those are lazy.

        Parameters
        ----------
        scores : array, frame or path, of shape (m, k)
        labelled : bool
            Return the same kind of object as `scores`, with the model's column names or grid.
        n_components : int or float, optional
            Use only this many leading components, or those with this share of the variance.
        center_by, regress_out : optional
            Each row's group and covariates, so that the group means and the regression are added
            back. By default they come from the scores' own labels, if those have them.
        memory, workers, storage_options
            As for `transform`.

        Returns
        -------
        float64 array with m rows
            With NaN in the columns that the model left out. Lazy ones are as from `transform`.

        Examples
        --------
        >>> streampca.load("model.h5").inverse_transform(np.zeros((5, 8))).shape
        (5, 64)
        """
        given = {"n_components": n_components, "center_by": center_by, "regress_out": regress_out}
        return in_memory.inverse(
            self, scores, given | {"memory": memory, "workers": workers}, labelled
        )

    @overload
    def diagnostics(
        self,
        rows: Any,
        confidence: float = 0.99,
        *,
        labelled: Literal[False] = False,
        **options: Unpack[InMemoryKeywords],
    ) -> Diagnostics: ...
    @overload
    def diagnostics(
        self,
        rows: Any,
        confidence: float = 0.99,
        *,
        labelled: bool,
        **options: Unpack[InMemoryKeywords],
    ) -> Any: ...
    @called_from_python
    def diagnostics(
        self,
        rows: Any,
        confidence: float = 0.99,
        *,
        labelled: bool = False,
        **options: Unpack[InMemoryKeywords],
    ) -> Any:
        """Return Hotelling's T² and the squared prediction error of each row, with their limits.

        Parameters
        ----------
        rows, labelled, **options
            As for `transform`.
        confidence : float
            The share of healthy rows that each limit should pass.

        Returns
        -------
        Diagnostics
            With `t2`, `spe`, `t2_limit`, `spe_limit` and `outliers`, which for anything on Dask are
            lazy. Labelled, it is a frame or a `Dataset` of those.

        Examples
        --------
        >>> streampca.load("model.h5").diagnostics(np.full((1, 64), 9.0)).outliers
        array([ True])
        """
        return in_memory.diagnostics(self, rows, {**options, "confidence": confidence}, labelled)

    @called_from_python
    def contributions(self, rows: Any, **options: Unpack[InMemoryKeywords]) -> Contributions:
        """Return each column's share of a row's T² and SPE.

        Parameters
        ----------
        rows, **options
            As for `transform`, or one row.

        Returns
        -------
        Contributions
            With `t2` and `spe`, of shape (m, n) or for one row (n,). They are never lazy.

        Examples
        --------
        >>> int(streampca.load("model.h5").contributions(100 * np.eye(64)[7]).spe.argmax())
        7
        """
        return in_memory.contributions(self, rows, options)

    @called_from_python
    def affine(self) -> tuple[Floats, Floats]:
        """Return `matrix` and `bias` such that `rows @ matrix + bias` gives the scores.

        `rows` has the columns that `inverse_transform` returns, and no missing values. With the
        mean folded into the bias, this loses digits that `transform` keeps if the mean is far
        from zero.

        Examples
        --------
        >>> model, rows = streampca.load("model.h5"), np.load("data.npy")
        >>> matrix, bias = model.affine()
        >>> np.allclose(rows @ matrix + bias, model.transform(rows))
        True
        """
        normalizing = ["--normalize-scores"] if self.options.get("normalize_scores") else []
        if flags := self.steps.flags() + normalizing:
            raise InputError(
                f"The model was fitted with {' and '.join(flags)}, which no matrix and bias can "
                "do. Use its transform(), or export it as .onnx or .npz."
            )
        mapping = projection(self, "error")
        bias = mapping.bias - np.einsum("nk,n->k", mapping.matrix, mapping.shift)
        if self.selection.names:
            return mapping.matrix, bias
        return widened(mapping.matrix, self.selection.places, self.input_columns), bias

    @called_from_python
    def flipped(self, *components: int) -> "Model":
        """Return a model whose scores and loadings have the other sign in these components.

        Parameters
        ----------
        *components : int
            Counting from 1. Those of a rotated model are the rotated ones.

        Returns
        -------
        Model
            A new one, with another id.

        Examples
        --------
        >>> model = streampca.load("model.h5")
        >>> np.array_equal(model.flipped(2).loadings()[:, 1], -model.loadings()[:, 1])
        True
        """
        return public(flipped(self, components))

    @called_from_python
    def loadings(self, scaling: LoadingScale = "unit") -> Floats:
        """Return the loadings, after any rotation.

        Parameters
        ----------
        scaling : {"unit", "covariance", "correlation"}
            "unit" gives vectors of length 1. The others relate each prepared column, without its
            weight, to each score at unit variance. The squared correlations are the columns' cos².

        Returns
        -------
        ndarray of shape (n, k)

        Examples
        --------
        >>> streampca.load("model.h5").loadings("correlation").shape
        (64, 8)
        """
        return loadings(self, parse_options({"scaling": scaling}, ["scaling"]).scaling)

    @called_from_python
    def to_xarray(self, scaling: LoadingScale | None = None) -> Any:
        """Return the components on the input's grid, without column weights.

        Parameters
        ----------
        scaling : optional
            Return these `loadings` instead.

        Returns
        -------
        DataArray
            With NaN in the columns that were left out, or had a weight of zero.

        Examples
        --------
        >>> streampca.fit("tas-*.nc", n_components=3).to_xarray().dims
        ('component', 'lat', 'lon')
        """
        from streampca.core.model.loadings import components_as_xarray

        return components_as_xarray(
            self, scaling and parse_options({"scaling": scaling}, ["scaling"]).scaling
        )

    @called_from_python
    def save(
        self,
        path: PathLike,
        *,
        overwrite: bool = False,
        moments: bool = True,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Write the model to an HDF5 file, whole or not at all.

        Parameters
        ----------
        path : path or URL
        overwrite : bool
            Replace a file that exists.
        moments : bool
            Without them the file is far smaller and scores alike, but cannot be merged.
        storage_options : dict, optional
            As for `streampca.load`.

        Examples
        --------
        >>> streampca.load("model.h5").save("small.h5", moments=False)
        """
        save_model(self if moments else replace(self, moments=None), path, overwrite=overwrite)

    def _repr_html_(self) -> str:
        from streampca.reporting.templating import model_html

        return model_html(self)


def public(model: data.Model, summary: Record | None = None) -> Model:
    """Give a model, as the verbs return it, its public methods and the summary of its job."""
    made = Model(**{each.name: getattr(model, each.name) for each in fields(model)})
    if summary:
        vars(made)["_summary"] = summary
    return made
