"""What the parts of a job need of one another, and the one check that compares them.

A part is a step, a route or an option. Steps and routes declare `needs`, `provides` and
`precludes` on their classes, and `parts_of` declares them for the other options.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from streampca.errors import InputError
from streampca.options.parsing import flag
from streampca.options.table import Options

# The reason of every part that changes which columns a row must have a value in.
SETTLED_LATER = "would settle that only afterwards"


@dataclass(frozen=True)
class Need:
    """Something that a part of a job cannot do without."""

    purpose: str  # completes a sentence whose subject is the part that has the need
    remedy: str = ""
    by_default: bool = True  # whether a job meets it even if no part provides it


@dataclass(frozen=True)
class JobPart:
    """A step, route or option, with what it needs of the others and what it does for them."""

    name: str  # as the user knows it
    needs: Sequence[Need] = ()
    provides: Sequence[Need] = ()
    # Each reason completes a sentence whose subject is this part, or several that share the reason.
    precludes: Mapping[Need, str] = field(default_factory=dict)
    remedy: str = ""  # for what it precludes, where the need's own will not do


# A job meets these only if some part provides them.
COUNT = Need("needs a given number of components", "Give -k a count.", by_default=False)
ITERATIONS = Need(
    "is for --solver iterative and --missing em",
    "Give one of those too, or drop it.",
    by_default=False,
)
ADJUSTING = Need(
    "is for --center-by and --regress-out", "Give one of those too, or drop it.", by_default=False
)
COUNTS = Need(
    "goes by counts, with or without their logarithm",
    "Give --normalize-total or --log1p too, or choose seurat_v3.",
    by_default=False,
)
RANKING = Need("is for --top-variable", "Give that too, or drop it.", by_default=False)
STANDARD_UNITS = Need(
    "limits standardised values", "Give --standardize too, or drop it.", by_default=False
)

# A job meets these unless some part precludes them.
COVARIANCE = Need("works on the float64 covariance of all the rows")
MOMENTS = Need("saves moments for a later merge")
RAW_COUNTS = Need("needs the raw counts")
FREQUENCIES = Need("centres and scales each column by its mean, which is twice a frequency")
SEPARATE_BATCHES = Need("ranks the columns within each batch")
KEPT_ROWS = Need(
    "must know which rows --missing drop leaves", "Give --missing mean or drop-columns instead."
)
REPEATED_PASSES = Need(
    "passes over all the rows in each iteration",
    "Give --missing mean or drop, or fit a model once and give it to the job as its model.",
)


def parts_of(options: Options, pooled: bool) -> list[JobPart]:
    """Return the parts that options add to a job, other than its steps and its route.

    `pooled` is whether the job's sums join those of earlier nights.
    """
    parts = []

    def declare(is_in_force: object, part: JobPart) -> None:
        if is_in_force:
            parts.append(part)

    declare(isinstance(options.n_components, int), JobPart("-k", provides=[COUNT]))
    rescaling = {FREQUENCIES: "would scale it again"}
    declare(
        options.standardize,
        JobPart("--standardize", provides=[STANDARD_UNITS], precludes=rescaling),
    )
    declare(not options.center, JobPart("--no-center", precludes={FREQUENCIES: "keeps the mean"}))
    declare(
        options.normalize == "binomial",
        JobPart("--normalize binomial", needs=[RAW_COUNTS, FREQUENCIES]),
    )
    declare(options.baseline, JobPart("--baseline", needs=[ADJUSTING]))
    declare(
        options.missing == "em", JobPart("--missing em", needs=[COVARIANCE, COUNT, REPEATED_PASSES])
    )
    declare(
        options.refine,
        JobPart("--refine", needs=[COVARIANCE], precludes={COVARIANCE: "sums it in another basis"}),
    )
    declare(
        options.precision == "mixed",
        JobPart("--precision mixed", precludes={COVARIANCE: "multiplies in float32"}),
    )
    declare(
        options.shard,
        JobPart("--shard", needs=[MOMENTS], precludes={COVARIANCE: "sums only some of them"}),
    )
    declare(
        not options.moments,
        JobPart(
            "--no-moments",
            precludes={MOMENTS: "would leave nothing to merge"},
            remedy="Give --no-moments to merge instead.",
        ),
    )
    for name in sorted(options.given(("tolerance", "max_passes"))):
        parts.append(JobPart(flag(name), needs=[ITERATIONS]))
    declare(
        options.top_variable,
        JobPart("--top-variable", provides=[RANKING], precludes={KEPT_ROWS: SETTLED_LATER}),
    )
    declare(
        options.top_variable_by is not None,
        JobPart("--top-variable-by", needs=[RANKING, SEPARATE_BATCHES]),
    )
    flavor = options.top_variable_flavor
    needs = [RANKING, COUNTS] if flavor == "seurat" else [RANKING]
    declare(flavor, JobPart(f"--top-variable-flavor {flavor}", needs=needs))
    rereading = "would have to read every input many times each night"
    declare(pooled, JobPart("a nightly job", precludes={REPEATED_PASSES: rereading}))
    return parts


def check_needs(parts: Sequence[JobPart]) -> None:
    """Raise `InputError` for the first need that another part precludes, or that none provides."""
    for part in parts:
        for need in part.needs:
            if others := [each for each in parts if each is not part and need in each.precludes]:
                raise _conflict(part, need, others)
            if not (need.by_default or any(need in each.provides for each in parts)):
                raise InputError(f"{part.name} {need.purpose}. {need.remedy}")


def _conflict(part: JobPart, need: Need, others: Sequence[JobPart]) -> InputError:
    """Return the error that blames the first of `others`, and any that have the same reason."""
    reason = others[0].precludes[need]
    names = " and ".join(each.name for each in others if each.precludes[need] == reason)
    remedy = others[0].remedy or need.remedy or f"Drop {part.name}, or drop {names}."
    return InputError(
        f"{part.name} cannot go with {names}. It {need.purpose}, and {names} {reason}. {remedy}"
    )
