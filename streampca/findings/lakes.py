"""What the folders and logs of a lake leave open."""

from streampca.findings.kinds import doubt

OF_LAKES = {
    "partition-key": doubt(
        "The column {key!r} counts as data, though a folder has it as a partition key.",
        "If it is none, give it to --exclude.",
    ),
}
