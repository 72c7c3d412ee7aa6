"""The table of all that a job can find out and say, short of refusing bad input outright.

A row's key is its name, and after a dot what tells it from others of that name. A doubt's name is
what `--allow` takes. `scripts/derive.py` writes the manual's page of findings from the table.
"""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from streampca import wording
from streampca.credentials import redacted
from streampca.errors import InputError

_MOST_LISTED = 20


class Grade(Enum):
    """What becomes of a finding."""

    FACT = auto()  # It was asked for, is normal, or has one sensible reading. Summaries list it.
    WARNING = auto()  # The result is right under every reading, but may be unexpected.
    DOUBT = auto()  # Two plausible readings give different results, so the job stops and asks.


class Kind(NamedTuple):
    """One row of the table. Its texts are templates for `str.format`."""

    grade: Grade
    message: str
    remedy: str = ""  # that settles a doubt, besides `--allow`


def _fact(message: str) -> Kind:
    return Kind(Grade.FACT, message)


def _warning(message: str) -> Kind:
    return Kind(Grade.WARNING, message)


def _doubt(message: str, remedy: str) -> Kind:
    return Kind(Grade.DOUBT, message, remedy)


# What an input's own metadata or layout leaves open
_OF_READING = {
    "sample-axes.time": _doubt(
        "{input} has its times along {time}, but its rows are taken along {axis}.",
        "To make each time a row, give --sample-axes {time}. Otherwise name the samples' axes.",
    ),
    "sample-axes.navigation": _doubt(
        "{input} has the navigation axes {axes}, but only axis {axis} is taken as rows.",
        "To make each signal a row, give --sample-axes {axes}.",
    ),
    "sample-axes.moment": _doubt(
        "{input} holds one moment and has no time axis, so its own axes are taken as rows and "
        "columns.",
        "To make each file a row, give --sample-axes {time}.",
    ),
    "gap-markers.attribute": _doubt(
        "{input} has the attribute {attribute} = {values}, which is not applied.",
        "If it marks gaps, give --na-values={values}.",
    ),
    "gap-markers.fill": _doubt(
        "{input} has the fill value {fill}, which counts as data wherever the array was not "
        "written.",
        "If it marks gaps, give --na-values={fill}.",
    ),
    "gap-markers.zero": _doubt(
        "{input} has Zarr's fill value of 0, so its zeros are gaps, as xarray reads them.",
        "If they are data, write it again with fill_value=None.",
    ),
    "valid-range.attribute": _doubt(
        "{input} has the attribute {attribute} = {values}, which is not applied.",
        "If some values beyond it mark gaps, give those to --na-values.",
    ),
    "valid-range.unusable": _doubt(
        "The valid range of {input} is not applied, since {cause}.",
        "If some values mark gaps, give those to --na-values.",
    ),
    "end-stamps": _doubt(
        "Each {time} of {input} is the end of its bounds, so a mean for January counts as "
        "February's.",
        "Write the middle of each row's bounds as its {time}.",
    ),
    "masks": _doubt("{input} has {mask} beside it, which is not applied.", "{remedy}"),
    "feature-types": _doubt(
        "{input} holds features of several types ({types}), and all are read.",
        "To choose one, give --where '{label}={first}'.",
    ),
    "logged": _doubt(
        "{input} is logged already, by its uns/log1p, and {steps} for raw counts.",
        "Name those with --dataset, such as layers/counts.",
    ),
    "attributes-unread": _doubt(
        "{input} is in a file that cannot be opened again, so its attributes and coordinates are "
        "not read.",
        "Close the file and give its path.",
    ),
    "header.words": _doubt(
        "{input}: line {line} has no numbers, so it is taken as part of the heading.",
        "If it names the columns, give --skip-rows {before} --header.",
    ),
    "header.uneven": _doubt(
        "{input}: line {line} has {words} words for {columns} columns, so it is taken as a title.",
        "If it names the columns, put quotes around each name that has a space. If not, give "
        "--skip-rows {line}.",
    ),
    "header.level": _doubt(
        "{input}: line {line} is taken as a further level of names, since those above it repeat.",
        "If it is data, give --skip-rows {before}.",
    ),
    "empty-rows": _doubt(
        "{input} has {count} with every field empty, and skipping those moves the later rows up.",
        "If they are rows of gaps, write NaN in them. If not, delete them.",
    ),
    "id-column.named": _doubt(
        "{input}: {columns} counts as data, though it is named like a label.",
        "If it is one, give --id-column or --exclude. If not, list the data in --columns.",
    ),
    "id-column.values": _doubt(
        "{input}: column {column} {how}, and makes {share:.0%} of the variance.",
        "If it is a date or an id, give it to --id-column.",
    ),
    "id-column.turned": _doubt(
        "{input} has no column of names, so its first counts as a sample.",
        "If it names the features, give it to --id-column.",
    ),
    "partition-key": _doubt(
        "The column {key!r} counts as data, though a folder has it as a partition key.",
        "If it is none, give it to --exclude.",
    ),
    "samples.annotation": _doubt(
        "{input}: {columns} count as samples.", "If they are none, give --where {condition!r}."
    ),
    "samples.totals": _doubt(
        "{input}: its last row is the sum of the others.",
        "If that is a total, remove it.",
    ),
    "gains": _doubt(
        "{input} has the attribute {attribute} = {values}, which is not applied.",
        "If it scales each column, give those factors to --column-weights.",
    ),
    "scale": _warning(
        "{input} has the attribute {attribute} = {values}, which is not applied, so results are in "
        "the stored units."
    ),
    "misfit-coordinate": _warning(
        "{label} has {shape} values where {input} needs {wanted}, so it is not used. Check that "
        "the file is whole."
    ),
    "time-units": _warning(
        "The units of {time} for {input} end in {rest!r}, which is passed over."
    ),
    "pickled-names": _warning(
        "{input} keeps some column names as pickled objects, which are never read, so they are "
        "called {names}, and match by place. Write them as plain str."
    ),
    "skipped-rows": _warning(
        "{input}: --skip-rows skips lines that look like part of the table: {lines}."
    ),
    "other-columns": _fact("{input}: {count} of {holds} {verb} left out: {columns}."),
    "other-columns.vectors": _fact(
        "{count} beside the lists in {vectors!r} {verb} left out: {columns}. --carry takes them "
        "to the scores."
    ),
    "feature-axis": _fact(
        "{input}: its first column only rises or falls, so it is taken to name the features."
    ),
}

# Whether the inputs are whole, and go with one another and with a model
_OF_INPUTS = {
    "missing-chunks": _doubt(
        "{input}: {missing} never written or went missing, and read as the fill value {fill}.",
        "If the data is whole, give --allow-missing-chunks.",
    ),
    "missing-chunks.unmapped": _doubt(
        "{input}: {missing} mapped to no source, and read as the fill value {fill}.",
        "Map them, or if the data is whole, give --allow-missing-chunks.",
    ),
    "uncounted-chunks": _fact("Missing chunks of {input} cannot be counted, and read as its fill."),
    "no-rows": _doubt(
        "{input} has no rows.",
        "If it is a reader or a query's result, it can be read only once, so make it again.",
    ),
    "repeats.input": _doubt(
        "{input} is given more than once, so its rows count again.", "Give it once."
    ),
    "repeats.rows": _doubt(
        "{inputs} overlap: the {labels} of {count} is also that of a row in an earlier input. All "
        "of them count.",
        "If they are the same rows, take the repeats out.",
    ),
    "repeats.merged": _doubt(
        "{one} and {other} chose among the same rows of {input}. Any row that meets the --where "
        "of both counts twice.",
        "Fit them with conditions that no row meets twice.",
    ),
    "shared-labels": _fact(
        "{inputs} share the {labels} of {count}, with other values. All of them count."
    ),
    "units": _doubt(
        "The {inputs} differ in their units, and nothing is converted: {units}.",
        "Convert them to one unit first.",
    ),
    "units.scale": _doubt(
        "The inputs differ in an attribute that scales their values, and that is not applied: "
        "{scales}.",
        "Store them on one scale, or name it as CF does: scale_factor and add_offset.",
    ),
    "variable-units": _warning(
        "{input} differ in their units ({units}), so the one with the largest numbers will "
        "prevail. Give --standardize, or weigh them with --column-weights."
    ),
    "array-names": _doubt(
        "Arrays of different names are taken for the same thing: {names}.",
        "If they are not, choose with --dataset.",
    ),
    "other-array": _fact("The model was fitted on {fitted}, and is applied to {names}."),
    "coordinates": _doubt(
        "{inputs}: columns labelled {theirs} are taken by place for {ours} of {owner}.",
        "Put the inputs on one axis.",
    ),
    "row-totals.excluded": _doubt(
        "{input}: rows are normalised before columns are selected, so these count too: {columns}.",
        "To keep an id out of that, give it to --id-column.",
    ),
    "row-totals.other": _doubt(
        "The rows of {input} are normalised over its {count}, and those of {owner} over {other:,}.",
        "Give rows with the same columns.",
    ),
    "row-totals.computed": _doubt(
        "{labels} of {input} goes by its {count}, and for {owner} it went by {other:,}.",
        "Give the rows whole, as in the fit.",
    ),
    "row-totals.merged": _doubt(
        "The rows were {done} over different numbers of columns: {counts}.",
        "Fit rows with the same columns.",
    ),
    "grid": _doubt(
        "{input} does not record its sample axes, so those of the fit are taken: {grid}.",
        "Write the scores in a format that records them, such as .h5 or .zarr.",
    ),
    "scores-order": _warning(
        "The {label} of {input} does not follow its rows' grid, {grid}. If they have been sorted, "
        "sort them back."
    ),
    "unshared-columns": _fact("Left out, since some input lacks them: {count} ({columns})."),
    "absent-columns": _fact(
        "{inputs}: {count} of {owner} absent, and filled with {fill}: {names}."
    ),
    "extra-columns": _warning(
        "{inputs}: {count} that {owner} does not use, and so ignored: {names}."
    ),
    "no-mask": _warning("{inputs}: there is no {mask}, so no row is masked."),
    "unknown-groups": _fact("In no group that the model knows, and so NaN: {count}."),
}

# Options that may not do what they seem to
_OF_OPTIONS = {
    "idle-options.dataset": _doubt(
        "{input} holds just one thing to read, so --dataset does nothing.", "{hint}"
    ),
    "idle-options.stream": _doubt("{flag} does nothing to a stream.", "Give a list instead."),
    "idle-text-option": _warning("{input} is no text table, so {flag} does nothing to it."),
    "idle-unfold": _warning("The rows of {input} fill no grid, so --unfold does nothing."),
    "repeated-flag": _warning("{flag} is given more than once, and only the last counts."),
    "places": _doubt(
        "{flag} {range} goes by the places of the columns, not by the numbers that name them, so "
        "in {input} it means {meaning}.",
        "If you meant the names, give --where 'column=LOW..HIGH'.",
    ),
    "spellings.condition": _doubt(
        "--where lists a value of {label} that no {noun} has, though some differ from it only in "
        "case or spacing.",
        "Spell it as they do.",
    ),
    "spellings.groups": _doubt(
        "{flag} keeps apart groups that differ only in case or spacing.",
        "If they are one group, spell them alike.",
    ),
    "unmet-value": _warning("--where lists a value of {label} that no {noun} has."),
    "unlabelled-variable": _warning(
        "{input}: {label} is no label of {variables}, so --where takes all of that."
    ),
    "areas": _doubt(
        "--column-weights multiplies each column by {label}, so its variance counts by the square "
        "of that.",
        "To count it by area, give the square roots of the areas, or coslat.",
    ),
    "weights.total": _doubt(
        "--weights are taken for counts of rows, and they add up to {total:.4g} for {count}, so "
        "the variances divide by {divisor:.4g}.",
        "If they are no counts, give --ddof 0.",
    ),
    "weights.residuals": _doubt(
        "{step} takes --weights for counts of rows, so their scale matters even with --ddof 0.",
        "If they are no counts, scale them to a mean of 1.",
    ),
    "in-turn": _doubt(
        "--center-by and --regress-out act one after the other, which leaves some of both effects "
        "in where the covariates differ between the groups.",
        "To fit them together, drop --center-by and give both to --regress-out{both}.",
    ),
    "numbered-groups": _doubt(
        "{label} holds whole numbers, so --regress-out fits a straight line to it.",
        "If they only name groups, give --regress-out 'C({label})'. For the line, give "
        "--regress-out 'I({label})'.",
    ),
    "text-among-numbers": _doubt(
        "{label} holds numbers, but also text, so --regress-out takes each value for a group.",
        "If the text marks gaps, give it to --na-values. For groups, give --regress-out "
        "'C({label})'.",
    ),
    "lone-rows": _warning("{flag} has {count} of just one row, which {consequence}."),
    "idle-covariates": _warning(
        "--regress-out passes over {labels}, which the other labels and the constant explain to 6 "
        "digits or more. To fit the powers of a number, centre it first."
    ),
    "ranked-logged": _warning(
        "{input} is logged already, so --top-variable goes by variance. For scanpy's rule, give "
        "the raw counts, with --log1p."
    ),
    "ranked-count": _fact("--top-variable {wanted} chose {count}, because {reason}."),
    "em-bias.totals": _doubt(
        "{step} counts gaps as zeros, and --missing em cannot make up for that, so rows with gaps "
        "come out too large.",
        "Normalise the rows beforehand, or give --missing drop.",
    ),
    "em-bias.absent": _doubt(
        "--missing em takes the means in absent columns for data, which distorts the variances.",
        "To have those estimated too, add the columns as gaps.",
    ),
}

# How far the numbers can be trusted
_OF_NUMBERS = {
    "unconverged.solver": _doubt(
        "The solver has not converged: after {count} the largest residual is {residual:.1e}, for "
        "a tolerance of {tolerance:g}.{untrusted}",
        "Raise --max-passes, or lower -k.",
    ),
    "unconverged.hidden": _doubt(
        "The solver has not converged for {components}, since rounding in the far larger PC1 hides "
        "what is left to do.",
        "Try --standardize, or --solver exact.",
    ),
    "unconverged.em": _doubt(
        "--missing em has not converged: after {count} the covariance still changes by "
        "{change:.1e} of PC1's variance, for a tolerance of {tolerance:g}.",
        "Raise --max-passes, or lower -k.",
    ),
    "rounding.integers": _doubt(
        "Values over 2^53 are rounded to float64, which loses much of how these columns vary: "
        "{columns}.",
        "If they are integers, subtract a constant from them first.",
    ),
    "rounding.explained": _doubt(
        "--regress-out explains these columns to about 7 digits or more, so they count as "
        "constant: {columns}.",
        "If they vary beyond that, give --refine.",
    ),
    "rounding.regression": _doubt(
        "--regress-out removes far more than it leaves, so rounding may have cost the variances up "
        "to {share:.0e} of PC1's.",
        "Give --refine to keep all digits.",
    ),
    "rounding.output": _doubt(
        "The values of {count} of the output are as small as {least:.1g}, which {dtype} rounds "
        "coarsely or to zero.",
        "Choose a wider --dtype.",
    ),
    "limits.fitted": _doubt(
        "The control limits are rough, since {rows:,.0f} rows are too few for {columns}. New rows "
        "lie further from the components than fitted ones, so many healthy ones are flagged.",
        "Take the limits from other healthy rows, with streampca calibrate.",
    ),
    "limits.calibrated": _doubt(
        "The control limits are rough, since they are taken from {rows:,} rows, of which under 2 "
        "lie past a limit at {percent:g}% confidence.",
        "Calibrate on more, or lower --confidence.",
    ),
    "limits.seen": _doubt(
        "The model was fitted on some of these rows, which it suits better than new ones, so the "
        "limits may be too tight.",
        "Calibrate on other healthy rows.",
    ),
    "rough-limits": _warning(
        "The control limits are rough, since {rows:,.0f} rows are few for {components} of "
        "{columns}. A fitted outlier may pass for a component, and new rows are flagged too often."
    ),
    "loose-limit": _warning(
        "The model does not know the variances after its last component, so its limit for SPE is "
        "an upper bound, and flags too few rows. The exact solver finds them."
    ),
    "no-variance": _warning("The data has no variance, so all variances and scores are zero."),
    "few-digits": _warning(
        "Rounding leaves under {digits} good digits in the variance of {components}. {advice} -k."
    ),
    "rank": _warning(
        "The data has rank {rank:,} as far as rounding can tell: the variance of the last {count} "
        "is below {floor:.3g}.{more}"
    ),
    "last-digits": _warning(
        "These columns vary only in their last digits, so they count as constant and are not "
        "standardised: {columns}."
    ),
    "mle": _warning(
        "-k mle kept every component that has any variance, as it does once a column is constant "
        "or follows from others. If the data has noise, leave those columns out."
    ),
    "varimax": _warning(
        "--rotate varimax has not converged, since some components have no simple structure to "
        "find. Its scores are valid, but another rotation may be simpler. Lower -k."
    ),
    "dropped-rows": _fact(
        "Left out for gaps, and NaN in any output: {dropped:,} of {rows:,} rows."
    ),
    "dropped-columns": _fact(
        "The model leaves out {count} {reason} that it was fitted on: {columns}."
    ),
    "filled": _fact("Filled {how}: {count}."),
    "many-means": _warning(
        "Means fill {share:.0%} of the values, which makes variances and scores too small. "
        "--missing em does not."
    ),
    "blank-loadings": _fact(
        "The {scaling} is NaN for {count} whose weight is zero, or whose spread the model cannot "
        "tell from none: {columns}."
    ),
    "centred-search": _warning(
        "The model subtracts the mean, which keeps distances but changes the {measures} of two "
        "rows. For such a search, fit with --no-center."
    ),
    "drift.columns": _warning(
        "The new model has {change} {count}: {columns}. Drift is measured over the others."
    ),
    "drift.steps": _warning(
        "The models prepare their rows differently, which adds to their drift: {steps}."
    ),
}

# What is written, and how the job runs
_OF_RUNNING = {
    "old-outputs": _doubt(
        "No input of this run is behind {outputs}, which a reader of the folder takes too.",
        "If a partition was written anew, delete its old outputs.",
    ),
    "labels.no-room": _warning("{output} has no room for row labels. The other formats do."),
    "labels.partial": _warning(
        "Only some inputs have the row labels {labels}, so none are written."
    ),
    "labels.undated": _warning(
        "Times in {units} name no dates, so each input's own numbers label its rows."
    ),
    "labels.unfolded": _warning(
        "The inputs differ in {label}, so {output} has it for each row, as {label}_."
    ),
    "not-undone": _warning("The restored rows are as they were after {steps}.{hint}"),
    "shard.partial": _warning(
        "{output} holds only shard {index}/{shards}: {own:,} of {count}. Give each shard its own "
        "output, or put {{stem}} in its name."
    ),
    "shard.idle": _fact("There are more shards than inputs, and this one has none to do."),
    "other-checkpoint": _fact(
        "The checkpoint in {folder} belongs to other inputs, options or versions, so {outcome}."
    ),
    "damaged.checkpoint": _warning("The checkpoint in {folder} is damaged, so {outcome}."),
    "damaged.copy": _warning(
        "The scratch copy in {folder} is damaged, so it was set aside and is made again."
    ),
    "damaged.output": _warning(
        "The part of {output} that an earlier run wrote is damaged, so it was set aside and is "
        "written again."
    ),
    "tight-budget": _warning(
        "The budget cannot hold a whole row of chunks, so each chunk is decoded up to {times} "
        "times a pass. A larger --memory would be faster."
    ),
    "mixed-kernels": _warning(
        "The workers at {workers} use {theirs}, and this process uses {ours}. The results are as "
        "exact, but their last bits can differ from run to run. Install streampca with a C "
        "compiler everywhere, and set STREAMPCA_KERNEL alike or not at all."
    ),
}

_OF_NIGHTS = {
    "unmatched-pattern": _warning("{cause}"),
    "skipped-input": _warning("Skipped until the next run: {cause}"),
    "too-old": _warning("Too old for the window, so neither fitted nor scored: {inputs}."),
    "rewritten": _warning(
        "{inputs} went as new files came to the same partition, and so count as rewritten, not as "
        "archived."
    ),
    "read-again.array": _warning("{input} {change}, so all of it is read again."),
    "read-again.options": _warning(
        "Rebuilding the moments of every input, because {options} changed."
    ),
    "read-again.lost": _warning(
        "Rebuilding the {sums} of {count} ({inputs}): {surveyed}the first input's columns changed, "
        "or the kept ones are lost."
    ),
    "read-again.revised": _warning(
        "This streampca reads {inputs} otherwise than the last, as it does with a valid range or "
        "na_values, so they are read again."
    ),
    "archived-revised": _warning(
        "The archived {inputs} were summed by an older streampca, which read files like this job's "
        "otherwise. If they had gaps that it took for data, or the reverse, bring them back and "
        "touch them."
    ),
    "lost-scores": _warning(
        "These scores have been {how} {output}: {scores}. To have them written again, {first}run "
        "once with rescore = true."
    ),
    "lost-scores.rollback": _warning(
        "The scores of {inputs} are gone, and their inputs are not as they were, so they cannot be "
        "brought back."
    ),
    "lost-manifest": _warning(
        "{output} has lost its manifest, so the job starts anew, without any archived inputs. To "
        "have those back, restore the manifest, and copy {aside} into {sums}."
    ),
    "shared-output": _warning(
        "{output} is also the output of {config}, and each run replaces the other's results."
    ),
    "stored-secret": _warning(
        "An earlier streampca stored the login or the query of an input's URL in {output}, where "
        "others may have read it. It is now removed from {files}, but not from any backup or old "
        "version of those. Replace any password or signature that it held."
    ),
    "commit.completed": _warning(
        "The last run was stopped after it had committed, and is now completed."
    ),
    "commit.untidy": _warning("The run is committed, and the next will tidy up. {cause}"),
    "new-basis": _warning(
        "The model has another number of components than the last, or other columns, so it cannot "
        "be rotated onto that. Its scores start a new basis."
    ),
    "idle-alert.outliers": _warning(
        "Nothing was judged, so max_outlier_fraction could not fire. {cause}"
    ),
    "idle-alert.angle": _warning(
        "No component is well separated yet, so max_angle has none to watch."
    ),
    "idle-alert.unknown": _warning("{cause}"),
}

TOPICS: Mapping[str, Mapping[str, Kind]] = {
    "Reading an input": _OF_READING,
    "Inputs together": _OF_INPUTS,
    "Options": _OF_OPTIONS,
    "Numbers": _OF_NUMBERS,
    "Outputs and running": _OF_RUNNING,
    "Nightly jobs": _OF_NIGHTS,
}
KINDS = {key: kind for topic in TOPICS.values() for key, kind in topic.items()}


def _doubts_among(kinds: Mapping[str, Kind]) -> tuple[str, ...]:
    keys = (key for key, kind in kinds.items() if kind.grade == Grade.DOUBT)
    return tuple(sorted({key.partition(".")[0] for key in keys}))


DOUBTS = _doubts_among(KINDS)
DOUBTS_OF_READING, DOUBTS_OF_NUMBERS = _doubts_among(_OF_READING), _doubts_among(_OF_NUMBERS)


class Finding(str):
    """A message from the table, with the key of its row and what was filled in."""

    key: str
    grade: Grade
    details: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.key.partition(".")[0]

    @property
    def with_remedy(self) -> str:
        return f"{self} {KINDS[self.key].remedy.format(**self.details)}".rstrip()

    def as_fact(self) -> "Finding":
        """Return the finding for a case in which it has proved harmless."""
        return self._graded(Grade.FACT, self)

    def as_warning(self) -> "Finding":
        """Return a doubt as a warning, for a caller who has no way to settle it."""
        return self._graded(Grade.WARNING, self.with_remedy) if self.grade == Grade.DOUBT else self

    def _graded(self, grade: Grade, text: str) -> "Finding":
        graded = Finding(text)
        vars(graded).update(vars(self), grade=grade)
        return graded


def finding(key: str, quoting: str = "", /, **details: Any) -> Finding:
    """Fill in a row of the table. `quoting` has ids or values of rows, which no model keeps."""
    text = KINDS[key].message.format(**details)
    found = Finding(wording.with_row_details(text, quoting) if quoting else text)
    found.key, found.grade, found.details = key, KINDS[key].grade, details
    return found


class DoubtError(InputError):
    """Refusal to go on until some `doubts` are settled. Each has a name and a message."""

    doubts: list[dict[str, str]]

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> "DoubtError":
        """Return the one refusal that lists all these doubts."""
        messages = {
            f"{each.with_remedy} To go on as it is, give --allow {each.name}.": each.name
            for each in findings
        }
        lines = list(messages)
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"There are {len(lines) - _MOST_LISTED:,} more."]
        error = cls("\n- ".join([f"{len(messages):,} doubts:", *lines]) if lines[1:] else lines[0])
        error.doubts = [
            {"name": name, "message": redacted(text)} for text, name in messages.items()
        ]
        return error
