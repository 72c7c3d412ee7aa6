"""What is written, and how a job or a night runs."""

from streampca.findings.kinds import doubt, fact, warning

OF_RUNNING = {
    "old-outputs": doubt(
        "No input of this run is behind {outputs}, which a reader of the folder takes too.",
        "If a partition was written anew, delete its old outputs.",
    ),
    "labels.no-room": warning("{output} has no room for row labels. The other formats do."),
    "labels.partial": warning(
        "Only some inputs have the row labels {labels}, so none are written."
    ),
    "labels.undated": warning(
        "Times in {units} name no dates, so each input's own numbers label its rows."
    ),
    "labels.unfolded": warning(
        "The inputs differ in {label}, so {output} has it for each row, as {label}_."
    ),
    "not-undone": warning("The restored rows are as they were after {steps}.{hint}"),
    "shard.partial": warning(
        "{output} holds only shard {index}/{shards}: {own:,} of {count}. Give each shard its own "
        "output, or put {{stem}} in its name."
    ),
    "shard.idle": fact("There are more shards than inputs, and this one has none to do."),
    "other-checkpoint": fact(
        "The checkpoint in {folder} belongs to other inputs, options or versions, so {outcome}."
    ),
    "damaged.checkpoint": warning("The checkpoint in {folder} is damaged, so {outcome}."),
    "damaged.copy": warning(
        "The scratch copy in {folder} is damaged, so it was set aside and is made again."
    ),
    "damaged.output": warning(
        "The part of {output} that an earlier run wrote is damaged, so it was set aside and is "
        "written again."
    ),
    "tight-budget": warning(
        "The budget cannot hold a whole row of chunks, so each chunk is decoded up to {times} "
        "times a pass. A larger --memory would be faster."
    ),
    "mixed-kernels": warning(
        "The workers at {workers} use {theirs}, and this process uses {ours}. The results are as "
        "exact, but their last bits can differ from run to run. Install streampca with a C "
        "compiler everywhere, and set STREAMPCA_KERNEL alike or not at all."
    ),
}

OF_NIGHTS = {
    "unmatched-pattern": warning("{cause}"),
    "skipped-input": warning("Skipped until the next run: {cause}"),
    "too-old": warning("Too old for the window, so neither fitted nor scored: {inputs}."),
    "rewritten": warning(
        "{inputs} went as new files came to the same partition, and so count as rewritten, not as "
        "archived."
    ),
    "read-again.array": warning("{input} {change}, so all of it is read again."),
    "read-again.options": warning(
        "Rebuilding the moments of every input, because {options} changed."
    ),
    "read-again.lost": warning(
        "Rebuilding the {sums} of {count} ({inputs}): {surveyed}the first input's columns changed, "
        "or the kept ones are lost."
    ),
    "read-again.revised": warning(
        "This streampca reads {inputs} otherwise than the last did, so they are read again."
    ),
    "archived-revised": doubt(
        "The archived {inputs} were summed by an older streampca, which read files like this job's "
        "otherwise.",
        "To have them read again, bring them back.",
    ),
    "being-repacked": warning(
        "{inputs} holds the rows of files that are still there, so it waits until those have gone."
    ),
    "new-columns": warning(
        "The inputs have gained {count} that the model leaves out: {names}. It keeps its columns "
        "until columns or exclude is changed."
    ),
    "idle-skip": warning("skip names no partition that is there: {names}."),
    "accepted": fact("Accepted: {alert}"),
    "lost-scores": warning(
        "These scores were deleted or altered in {output}, and are written again: {scores}."
    ),
    "lost-scores.rollback": warning(
        "The scores of {inputs} are not brought back, since their rows may have left the inputs."
    ),
    "lost-inputs": doubt(
        "{cause} So {inputs} would leave the model.",
        "If a disk is not mounted, mount it. If they were archived, set keep_missing = true.",
    ),
    "lost-sums": doubt(
        "The kept moments of {inputs} no longer apply or are lost, and the files are archived or "
        "replaced, so their rows would leave the model.",
        "Undo the change of options or columns, or bring the files back.",
    ),
    "lost-sums.archived": doubt(
        "This run would drop the moments of {inputs}, which are archived and cannot be made again.",
        "Keep them with keep_missing = true, or let them go with keep_missing = false.",
    ),
    "lost-manifest": doubt(
        "{output} has lost its manifest, so the job would start anew, without any archived inputs.",
        "Restore the manifest from a backup.",
    ),
    "restored-manifest": warning(
        "{output} had lost its manifest, which is restored from its copy."
    ),
    "other-job": doubt(
        "{output} is the output of {job}, and this run would replace its results.",
        "Choose another output.",
    ),
    "stored-secret": warning(
        "An earlier streampca stored the login or the query of an input's URL in {output}, where "
        "others may have read it. It is now removed from {files}, but not from any backup or old "
        "version of those. Replace any password or signature that it held."
    ),
    "commit.completed": warning(
        "The last run was stopped after it had committed, and is now completed."
    ),
    "commit.untidy": warning("The run is committed, and the next will tidy up. {cause}"),
    "new-basis": warning(
        "The model has another number of components than the last, or other columns, so it cannot "
        "be rotated onto that. Its scores start a new basis."
    ),
    "idle-alert.outliers": warning(
        "Nothing was judged, so max_outlier_fraction could not fire. {cause}"
    ),
    "idle-alert.angle": warning(
        "No component is well separated yet, so max_angle has none to watch."
    ),
    "idle-alert.drift": warning("The model shares no columns with the last, so drift is unknown."),
    "idle-alert.unknown": warning("{cause}"),
}
