"""Some options need to see all the rows before a fit can sum any. This module says which."""

from streampca.core.prepare.column_steps import FillAbsent
from streampca.core.prepare.step import ColumnStep, OwnPass, RowStep
from streampca.core.prepare.steps import wanted_kinds
from streampca.options.parsing import flag
from streampca.options.table import Options


def own_passes(options: Options) -> list[tuple[type[RowStep], OwnPass]]:
    """Return each row step that learns in a pass of its own, with that pass."""
    kinds = wanted_kinds(options, RowStep)
    return [(kind, own) for kind in kinds if (own := kind.own_pass(options))]


def survey_reasons(options: Options) -> list[str]:
    """Return the flags that call for the survey of the columns."""
    names = [kind.option for kind in wanted_kinds(options, ColumnStep)]
    reasons = [flag(name) for name in (["top_variable", *names] if options.top_variable else names)]
    return [f"{each} mean" if each == flag(FillAbsent.option) else each for each in reasons]


def needs_survey(options: Options) -> bool:
    """Tell whether a fit needs any pass over all its rows before it can sum the moments."""
    return bool(own_passes(options) or survey_reasons(options) or options.missing == "mean")


def ranks_by_dispersion(options: Options) -> bool:
    """Tell whether `--top-variable` is given, and takes the values for counts."""
    kinds = wanted_kinds(options, RowStep)
    return bool(options.top_variable and kinds) and all(kind.for_counts for kind in kinds)
