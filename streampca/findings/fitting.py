"""Options that may not do what they seem to, and how far the numbers can be trusted."""

from streampca.findings.kinds import doubt, fact, warning

OF_OPTIONS = {
    "idle-options.dataset": doubt(
        "{input} holds just one thing to read, so --dataset does nothing.", "{hint}"
    ),
    "idle-options.stream": doubt("{flag} does nothing to a stream.", "Give a list instead."),
    "idle-text-option": warning("{input} is no text table, so {flag} does nothing to it."),
    "idle-unfold": warning("The rows of {input} fill no grid, so --unfold does nothing."),
    "repeated-flag": warning("{flag} is given more than once, and only the last counts."),
    "places": doubt(
        "{flag} {range} goes by the places of the columns, not by the numbers that name them, so "
        "in {input} it means {meaning}.",
        "If you meant the names, give --where 'column=LOW..HIGH'.",
    ),
    "places.listed": doubt(
        "{flag} {places} goes by the places of the columns, not by the numbers that name them, so "
        "in {input} it means {meaning}.",
        "If you meant the names, give --where '{condition}' instead.",
    ),
    "spellings.condition": doubt(
        "--where lists a value of {label} that no {noun} has, though some differ from it only in "
        "case or spacing.",
        "Spell it as they do.",
    ),
    "spellings.groups": doubt(
        "{flag} keeps apart groups that differ only in case or spacing.",
        "If they are one group, spell them alike.",
    ),
    "unmet-value": warning("--where lists a value of {label} that no {noun} has."),
    "unlabelled-variable": warning(
        "{input}: {label} is no label of {variables}, so --where takes all of that."
    ),
    "areas": doubt(
        "--column-weights multiplies each column by {label}, so its variance counts by the square "
        "of that.",
        "To count it by area, give the square roots of the areas, or coslat.",
    ),
    "areas.given": doubt(
        "--column-weights multiplies each column by {label}, which is named as an area, so its "
        "variance counts by the square of that.",
        "To count it by area, give the square roots under another name, as in "
        "np.sqrt(areas).rename('root').",
    ),
    "weights.total": doubt(
        "--weights are taken for counts of rows, and they add up to {total:.4g} for {count}, so "
        "the variances divide by {divisor:.4g}.",
        "If they are no counts, give --ddof 0.",
    ),
    "weights.residuals": doubt(
        "{step} takes --weights for counts of rows, so their scale matters even with --ddof 0.",
        "If they are no counts, scale them to a mean of 1.",
    ),
    "numbered-groups": doubt(
        "{label} holds whole numbers, so --regress-out fits a straight line to it.",
        "If they only name groups, give --regress-out 'C({label})'. For the line, give "
        "--regress-out 'I({label})'.",
    ),
    "text-among-numbers": doubt(
        "{label} holds numbers as text, so --regress-out takes each value for a group.",
        "For a line, give --regress-out 'I({label})', and leave out any other text with --where "
        "'{label}!=TEXT'. For groups, give --regress-out 'C({label})'.",
    ),
    "lone-rows": warning("{flag} has {count} of just one row, which {consequence}."),
    "idle-covariates": doubt(
        "--regress-out passes over {labels}, which the other labels and the constant explain to 6 "
        "digits or more.",
        "If they add nothing, leave them out. To fit the powers of a number, centre it first.",
    ),
    "ranked-logged": doubt(
        "{input} is logged already, so --top-variable goes by variance, and not by scanpy's rule.",
        "For that, give --log1p, and name the raw counts with --dataset, such as layers/counts.",
    ),
    "ranked-count": fact("--top-variable {wanted} chose {count}, because {reason}."),
    "other-model": doubt(
        "{input} does not say which model made it, and {model}, which was written with it, is "
        "another one.",
        "Give that model.",
    ),
    "em-bias.totals": doubt(
        "{step} counts gaps as zeros, and --missing em cannot make up for that, so rows with gaps "
        "come out too large.",
        "Normalise the rows beforehand, or give --missing drop.",
    ),
    "em-bias.absent": doubt(
        "--missing em takes the means in absent columns for data, which distorts the variances.",
        "To have those estimated too, add the columns as gaps.",
    ),
}

_IN_ONE_JOB = "Give all the inputs to one fit, which can read them twice."

OF_NUMBERS = {
    "second-pass.regression": fact(
        "The rows were read a second time, since --regress-out removes far more than it leaves."
    ),
    "second-pass.variances": fact(
        "The rows were read a second time, for variances that the first pass lost to rounding."
    ),
    "unconverged.solver": doubt(
        "The solver has not converged: after {count} the largest residual is {residual:.1e}, for "
        "a tolerance of {tolerance:g}.{untrusted}",
        "Raise --max-passes, or lower -k.",
    ),
    "unconverged.hidden": doubt(
        "The solver has not converged for {components}, since rounding in the far larger PC1 hides "
        "what is left to do.",
        "Try --standardize, or --solver exact.",
    ),
    "unconverged.em": doubt(
        "--missing em has not converged: after {count} the covariance still changes by "
        "{change:.1e} of PC1's variance, for a tolerance of {tolerance:g}.",
        "Raise --max-passes, or lower -k.",
    ),
    "rounding.integers": doubt(
        "Values over 2^53 are rounded to float64, which loses much of how these columns vary: "
        "{columns}.",
        "If they are integers, subtract a constant from them first.",
    ),
    "rounding.explained": doubt(
        "--regress-out explains these columns to about 7 digits or more, so they count as "
        "constant: {columns}.",
        _IN_ONE_JOB,
    ),
    "rounding.regression": doubt(
        "--regress-out removes far more than it leaves, so rounding may have cost the variances up "
        "to {share:.0e} of PC1's.",
        _IN_ONE_JOB,
    ),
    "rounding.output": doubt(
        "The values of {count} of the output are as small as {least:.1g}, which {dtype} rounds "
        "coarsely or to zero.",
        "Choose a wider --dtype.",
    ),
    "limits.fitted": doubt(
        "The control limits are rough, since {rows:,.0f} rows are too few for {components} of "
        "{columns}. New rows lie further from the components than fitted ones, so many healthy "
        "ones are flagged.",
        "Take the limits from other healthy rows, with streampca calibrate.",
    ),
    "limits.calibrated": doubt(
        "The control limits are rough, since they are taken from {rows:,} rows, of which under 2 "
        "lie past a limit at {percent:g}% confidence.",
        "Calibrate on more, or lower --confidence.",
    ),
    "limits.seen": doubt(
        "The model was fitted on some of these rows, which it suits better than new ones, so the "
        "limits may be too tight.",
        "Calibrate on other healthy rows.",
    ),
    "limits.faulty": doubt(
        "The model flags {share:.0%} of these rows, so they may be faulty, and limits from them "
        "would let such faults pass.",
        "Calibrate on healthy rows. If these are, the process has changed, so fit it again.",
    ),
    "rough-limits": warning(
        "The control limits are rough, since {rows:,.0f} rows are few for {components} of "
        "{columns}. A fitted outlier may pass for a component, and new rows are flagged too often."
    ),
    "loose-limit": warning(
        "The model does not know the variances after its last component, so its limit for SPE is "
        "an upper bound, and flags too few rows. The exact solver finds them."
    ),
    "no-variance": warning("The data has no variance, so all variances and scores are zero."),
    "few-digits": warning(
        "Rounding leaves under {digits} good digits in the variance of {components}. {advice} -k."
    ),
    "rank": warning(
        "The data has rank {rank:,} as far as rounding can tell: the variance of the last {count} "
        "is below {floor:.3g}.{more}"
    ),
    "last-digits": warning(
        "These columns vary only in their last digits, so they count as constant and are not "
        "standardised: {columns}."
    ),
    "mle": warning(
        "-k mle kept every component that has any variance, as it does once a column is constant "
        "or follows from others. If the data has noise, leave those columns out."
    ),
    "varimax": warning(
        "--rotate varimax has not converged, since some components have no simple structure to "
        "find. Its scores are valid, but another rotation may be simpler. Lower -k."
    ),
    "pairing.stamps": doubt(
        "{input} has one row a {period}, as the scores have, but at other times, such as {theirs} "
        "for {ours}. Rows are paired by the {period} that their times fall in.",
        "If either is stamped at the end of its {period}, stamp it in the middle.",
    ),
    "pairing.rates": doubt(
        "{input} has a row a {theirs}, and the scores one a {ours}. Only rows of the very same "
        "time are paired.",
        "Average the finer of the two over the other's periods.",
    ),
    "pairing.place": doubt(
        "The rows of {input} are labelled by {theirs}, and the scores by {ours}. Those share no "
        "value, so rows are paired by their places.",
        "If they are in another order, label both alike.",
    ),
    "pairing.few": doubt(
        "Only {count:,} rows of {input} have the {by} of a row of scores, as if by chance.",
        "Check that the scores are of these rows.",
    ),
    "unpaired-rows": fact(
        "Of {rows:,} rows, {paired:,} have scores and take part. There are {scores:,} rows of "
        "scores."
    ),
    "shrinkage": fact(
        "The model has {columns:,} columns and only {rows:,} rows, so the scores of other rows are "
        "shrunk towards zero: to about {shares} of the size that they would have had in the fit."
    ),
    "dropped-rows": fact("Left out for gaps, and NaN in any output: {dropped:,} of {rows:,} rows."),
    "dropped-columns": fact(
        "The model leaves out {count} {reason} that it was fitted on: {columns}."
    ),
    "filled": fact("Filled {how}: {count}."),
    "many-means": warning(
        "Means fill {share:.0%} of the values, which makes variances and scores too small. "
        "--missing em does not."
    ),
    "blank-loadings": fact(
        "The {scaling} is NaN for {count} whose weight is zero, or whose spread the model cannot "
        "tell from none: {columns}."
    ),
    "centred-search": warning(
        "The model subtracts the mean, which keeps distances but changes the {measures} of two "
        "rows. For such a search, fit with --no-center."
    ),
    "drift.columns": warning(
        "The new model has {change} {count}: {columns}. Drift is measured over the others."
    ),
    "drift.steps": warning(
        "The models prepare their rows differently, which adds to their drift: {steps}."
    ),
}
