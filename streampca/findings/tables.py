"""What a table's layout, names or values leave open."""

from streampca.findings.kinds import doubt, fact, warning

OF_TABLES = {
    "header.words": doubt(
        "{input}: line {line} has no numbers, so it is taken as part of the heading.",
        "If it names the columns, give --skip-rows {before} --header.",
    ),
    "header.uneven": doubt(
        "{input}: line {line} has {words} words for {columns} columns, so it is taken as a title.",
        "If it names the columns, put quotes around each name that has a space. If not, give "
        "--skip-rows {line}.",
    ),
    "header.level": doubt(
        "{input}: line {line} is taken as a further level of names, since those above it repeat.",
        "If it is data, give --skip-rows {before}.",
    ),
    "empty-rows": doubt(
        "{input} has {count} with every field empty, and skipping those moves the later rows up.",
        "If they are rows of gaps, write NaN in them. If not, delete them.",
    ),
    "id-column.named": doubt(
        "{input}: {columns} counts as data, though it is named like a label.",
        "If it is one, give --id-column or --exclude. If not, list the data in --columns.",
    ),
    "id-column.values": doubt(
        "{input}: column {column} {how}, and makes {share:.0%} of the variance.",
        "If it is a date or an id, give it to --id-column.",
    ),
    "id-column.turned": doubt(
        "{input} has no column of names, so its first counts as a sample.",
        "If it names the features, give it to --id-column.",
    ),
    "samples.annotation": doubt(
        "{input}: {columns} count as samples.", "If they are none, give --where {condition!r}."
    ),
    "samples.totals": doubt(
        "{input}: its last row is the sum of the others.",
        "If that is a total, remove it.",
    ),
    "numbers-as-text": doubt(
        "{input}: numbers are held as text in {columns}, and text is left out.",
        "If they are data, give --columns ':,{names}'. If not, give --exclude {names!r}.",
    ),
    "pickled-names": warning(
        "{input} keeps some column names as pickled objects, which are never read, so they are "
        "called {names}, and match by place. Write them as plain str."
    ),
    "skipped-rows": warning(
        "{input}: --skip-rows skips lines that look like part of the table: {lines}."
    ),
    "other-columns": fact("{input}: {count} of {holds} {verb} left out: {columns}."),
    "other-columns.vectors": fact(
        "{count} beside the lists in {vectors!r} {verb} left out: {columns}. --carry takes them "
        "to the scores."
    ),
    "feature-axis": fact(
        "{input}: its first column only rises or falls, so it is taken to name the features."
    ),
}
