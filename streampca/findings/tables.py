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
    "id-column.named": doubt(
        "{input}: {columns} counts as data, though it is named like a label.",
        "If it is one, give --id-column {first!r}, or --exclude {first!r} if another column is "
        "the id. If not, list the data in --columns.",
    ),
    "id-column.values": doubt(
        "{input}: column {column} {how}, and makes {share:.0%} of the variance.",
        "If it is a date or an id, give it to --id-column, or to --exclude if another column is "
        "the id.",
    ),
    "id-column.serial": doubt(
        "{input}: column {column!r} counts as data, though it runs like a spreadsheet's dates.",
        "If they are dates, give --id-column {column!r}.",
    ),
    "id-column.turned": doubt(
        "{input} has no column of names, so its first counts as a sample.",
        "If it names the features, give --id-column {first!r}.",
    ),
    "samples.annotation": doubt(
        "{input}: {columns} count as samples.", "If they are none, give --where {condition!r}."
    ),
    "samples.codes": doubt(
        "{input}: line {line} has a word where the rows below have a date.",
        "If it is no sample, give --where {condition!r}.",
    ),
    "samples.counters": doubt(
        "{input} ends with {names}, which count the reads that fell in no gene.",
        "To leave them out, give --skip-footer {count}.",
    ),
    "samples.totals": doubt(
        "{input}: its last row is the sum of the others.",
        "If that is a total, give --skip-footer 1, which cuts every input alike.",
    ),
    "samples.total-line": doubt(
        "{input}: its last row is the sum of the others, in line {line}.",
        "If that is a total, give --skip-footer {count}, which cuts every input alike.",
    ),
    "samples.total-row": doubt(
        "{input}: the row in line {line} is the sum of the others.",
        "If that is a total, give --where {condition!r}.",
    ),
    "late-keys": doubt(
        "{input}: line {line} has a number for {key!r}, which is left out since the first lines "
        "lack that key.",
        "If it is data, give --columns ':,{key}'.",
    ),
    "late-keys.lists": doubt(
        "{input}: line {line} has a list of numbers for {key!r}, which is left out since the "
        "first lines lack that key.",
        "If such lists are the data, give --dataset {key!r}.",
    ),
    "numbers-as-text": doubt(
        "{input}: numbers are held as text in {columns}, and text is left out.",
        "If they are data, give --columns ':,{names}'. If not, give --exclude {names!r}.",
    ),
    "numbers-as-text.lists": doubt(
        "{input}: lists of numbers are held as text in {name!r}, and text is left out.",
        "If they are the data, give --dataset {name!r}. If not, give --exclude {item!r}.",
    ),
    "pickled-names": doubt(
        "{input} keeps some column names as pickled objects, which are never read, so they are "
        "called {names}, and match by place.",
        "If the columns' order may differ, write their names as plain str.",
    ),
    "skipped-rows": doubt(
        "{input}: --skip-rows skips lines that look like part of the table: {lines}.",
        "If they are, give --skip-rows {before}.",
    ),
    "idle-footer": warning("{input} is no table, so --skip-footer leaves out none of its rows."),
    "footer": fact("{input}: what follows the row in line {line} is left out as a footer."),
    "other-columns": fact("{input}: {count} of {holds} {verb} left out: {columns}."),
    "other-columns.vectors": fact(
        "{count} beside the lists in {vectors!r} {verb} left out: {columns}. --carry takes them "
        "to the scores."
    ),
    "feature-axis": fact(
        "{input}: its first column only rises or falls, so it is taken to name the features."
    ),
}
