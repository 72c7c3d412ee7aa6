"""Whether the inputs are whole, and go with one another and with a model."""

from streampca.findings.kinds import doubt, fact, warning

OF_INPUTS = {
    "missing-chunks": doubt(
        "{input}: {missing} never written or went missing, and read as the fill value {fill}.",
        "If the data is whole, give --allow-missing-chunks.",
    ),
    "missing-chunks.unmapped": doubt(
        "{input}: {missing} mapped to no source, and read as the fill value {fill}.",
        "Map them, or if the data is whole, give --allow-missing-chunks.",
    ),
    "uncounted-chunks": fact("Missing chunks of {input} cannot be counted, and read as its fill."),
    "no-rows": doubt(
        "{input} has no rows.",
        "If it is a reader or a query's result, it can be read only once, so make it again.",
    ),
    "repeats.input": doubt(
        "{input} is given more than once, so its rows count again.", "Give it once."
    ),
    "repeats.copy": doubt(
        "{one} and {other} have as many rows, and those that were compared are the same.",
        "If one is a copy, leave it out.",
    ),
    "repeats.rows": doubt(
        "{inputs} overlap: the {labels} of {count} is also that of a row in an earlier input. All "
        "of them count.",
        "If they are the same rows, take the repeats out.",
    ),
    "repeats.times": doubt(
        "{input}: the {time} of {count} is also that of an earlier one. All of them count.",
        "If they are the same rows, take the repeats out, as xarray's drop_duplicates does.",
    ),
    "repeats.merged": doubt(
        "{one} and {other} chose among the same rows of {input}. Any row that meets the --where "
        "of both counts twice.",
        "Fit them with conditions that no row meets twice.",
    ),
    "repeats.periods": doubt(
        "{one} and {other} overlap in time, so the rows of those times count twice.",
        "If they are the same rows, fit one again with a --where on the time that leaves them out.",
    ),
    "repeats.sums": doubt(
        "{one} and {other} have as many rows and, but for rounding, the same sums.",
        "If they were fitted on copies of the same rows, leave one out.",
    ),
    "shared-labels": fact(
        "{inputs} share the {labels} of {count}, with other values. All of them count."
    ),
    "units": doubt(
        "The {inputs} differ in their units, and nothing is converted: {units}.",
        "Convert them to one unit first.",
    ),
    "units.scale": doubt(
        "The inputs differ in an attribute that scales their values, and that is not applied: "
        "{scales}.",
        "Store them on one scale, or name it as CF does: scale_factor and add_offset.",
    ),
    "variable-units": warning(
        "{input} differ in their units ({units}), so the one with the largest numbers will "
        "prevail. Give --standardize, or weigh them with --column-weights."
    ),
    "old-reading": doubt(
        "{old} has rows that streampca 0.1 read, which read inputs like those of {new} otherwise.",
        "If their inputs are alike, fit those of {old} again.",
    ),
    "array-names": doubt(
        "Arrays of different names are taken for the same thing: {names}.",
        "If they are not, choose with --dataset.",
    ),
    "other-array": fact("The model was fitted on {fitted}, and is applied to {names}."),
    "coordinates": doubt(
        "{inputs}: columns labelled {theirs} are taken by place for {ours} of {owner}.",
        "Put the inputs on one axis.",
    ),
    "row-totals.excluded": doubt(
        "{input}: rows are normalised before columns are selected, so these count too: {columns}.",
        "To keep an id out of that, give it to --id-column.",
    ),
    "row-totals.other": doubt(
        "The rows of {input} are normalised over its {count}, and those of {owner} over {other:,}.",
        "Give rows with the same columns.",
    ),
    "row-totals.computed": doubt(
        "{labels} of {input} goes by its {count}, and for {owner} it went by {other:,}.",
        "Give the rows whole, as in the fit.",
    ),
    "row-totals.merged": doubt(
        "The rows were {done} over different numbers of columns: {counts}.",
        "Fit rows with the same columns.",
    ),
    "grid": doubt(
        "{input} does not record its sample axes, so those of the fit are taken: {grid}.",
        "Write the scores in a format that records them, such as .h5 or .zarr.",
    ),
    "grid.order": doubt(
        "The {label} of {input} does not follow its rows' grid, {grid}.",
        "If they have been sorted, sort them back.",
    ),
    "unshared-columns": fact("Left out, since some input lacks them: {count} ({columns})."),
    "absent-columns": fact("{inputs}: {count} of {owner} absent, and filled with {fill}: {names}."),
    "extra-columns": warning(
        "{inputs}: {count} that {owner} does not use, and so ignored: {names}."
    ),
    "no-mask": warning("{inputs}: there is no {mask}, so no row is masked."),
    "unknown-groups": fact("In no group that the model knows, and so NaN: {count}."),
}
