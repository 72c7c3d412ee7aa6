"""What the folders and logs of a lake leave open."""

from streampca.findings.kinds import doubt, fact

OF_LAKES = {
    "table-version": fact("{table} is read as its log has it, at {version}."),
    "superseded-files": fact("Files that {folder} does not list as its parts are left out."),
    "filtered-cells": fact("Of Cell Ranger's outputs in {folder}, the filtered matrices are read."),
    "stored-key": fact("The column {key!r} is a partition key, so it is a label."),
    "partition-key": doubt(
        "The column {key!r} counts as data, though a folder has it as a partition key.",
        "If it is none, give --exclude {key}.",
    ),
    "unlisted-files": doubt(
        "Some of the files given are not among those that {folder} lists as current.",
        "Give {folder} itself.",
    ),
    "splits": doubt(
        "{folder} holds several splits or subsets, which would be stacked: {splits}.",
        "Give one, such as '{example}'.",
    ),
}
