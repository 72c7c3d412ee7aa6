"""Write the files that follow from the table of options and that cannot read it as they run.

Those are the Python keywords' types, which editors and mypy need spelt out, and the manual's
reference. The manual's page of findings likewise follows from their table. Run this after changing
either. A test fails until you have.
"""

import ast
import inspect
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from string import Formatter

from streampca.findings import TOPICS, Grade
from streampca.options.table import IN_MEMORY, ROWS, Options

ROOT = Path(__file__).parents[1]
KEYWORDS, REFERENCE = ROOT / "streampca/options/keywords.py", ROOT / "docs/options.md"

KEYWORDS_HEAD = '''\
"""The types of the Python keywords. `scripts/derive.py` writes them from the table."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

from streampca.options.readers import Items, Markers, PathLike
from streampca.options.table import LoadingScale, Missing, Precision
'''
REFERENCE_HEAD = """\
# Options

<!-- scripts/derive.py writes this page from streampca/options/table.py. -->

An option's Python keyword is also its key in a [nightly config](nightly.md), which takes those
of `reduce` apart from {not_keys}. Errors spell an option as you did. A `LIST` is
comma-separated, or a list in Python and TOML. `no_center=True` also stands for `center=False`.
"""
FINDINGS_HEAD = """\
# List of findings

<!-- scripts/derive.py writes this page from streampca/findings. -->

[Facts, warnings and doubts](findings.md) explains the classes. Every doubt is also settled by
`--allow` and its name.
"""


def keywords() -> str:
    """Return a module with a `TypedDict` for each verb, and for each set that shares keywords."""
    lines = {frozenset([verb]): [] for row in ROWS.values() for verb in row.verbs}
    for name, row in ROWS.items():
        # Where dry_run changes what a function returns, its overloads declare that instead.
        verbs = frozenset(row.verbs) - ({"fit", "reduce", "merge"} if name == "dry_run" else set())
        lines.setdefault(verbs, []).append(f"{name}: {keyword_type(name)}")
        if name == "center":
            lines[verbs].append("no_center: bool | None")

    def class_name(verbs: frozenset[str]) -> str:
        if len(verbs) > 1:
            return f"_With{camel_case(lines[verbs][0].partition(':')[0])}"
        return f"{'InMemory' if IN_MEMORY in verbs else camel_case(min(verbs))}Keywords"

    classes = [KEYWORDS_HEAD]
    for verbs in sorted(lines, key=len, reverse=True):
        wider = [each for each in lines if each > verbs]
        bases = [class_name(each) for each in wider if not any(each > other for other in wider)]
        docstring = [f'"""The keywords of `streampca.{min(verbs)}`."""']
        body = [*docstring, *lines[verbs]] if len(verbs) == 1 else lines[verbs]
        head = f"class {class_name(verbs)}({', '.join(bases) or 'TypedDict'}, total=False):"
        classes.append("\n    ".join([head, *body]))
    return tidied("\n\n\n".join(classes))


def keyword_type(name: str) -> str:
    """Return the annotation of the argument of an option's reader, or else that of its field."""
    if read := ROWS[name].read:
        annotation = ast.parse(inspect.getsource(read)).body[0].args.args[0].annotation
    else:
        (body,) = (node.body for node in ast.parse(inspect.getsource(Options)).body)
        fields = {node.target.id: node for node in body if isinstance(node, ast.AnnAssign)}
        annotation = fields[name].annotation
    text = ast.unparse(annotation).removesuffix(" | None")
    return text if text == "Any" else f"{text} | None"  # None means that it is not given


def reference() -> str:
    """Return the manual's page of options, with a table for each panel of `--help`."""
    panels = defaultdict(list)
    for name, row in ROWS.items():
        flags = ", ".join(f"`{each}`" for flag in row.flags for each in flag.split("/"))
        value = " ".join(f"`{word}`" for word in row.usage.split()[len(row.flags) :])
        meaning = re.sub(r"--[\w-]+", r"`\g<0>`", row.help)
        if row.page:
            meaning += f" [More]({row.page})."
        cells = f"{flags} {value}".strip(), f"`{name}`", meaning, ", ".join(row.verbs)
        panels[row.panel].append(" | ".join(cell.replace("|", r"\|") for cell in cells))
    not_keys = [f"`{name}`" for name, row in ROWS.items() if not row.in_config]
    parts = [REFERENCE_HEAD.format(not_keys=f"{', '.join(not_keys[:-1])} and {not_keys[-1]}")]
    for panel, rows in panels.items():
        lines = ["Flag | Keyword | Meaning | Taken by", "--- | --- | --- | ---", *rows]
        parts.append(f"## {panel}\n\n" + "".join(f"| {line} |\n" for line in lines))
    return "\n".join(parts)


def findings() -> str:
    """Return the manual's list of findings, with a table for each topic."""

    def shown(template: str) -> str:
        parts = Formatter().parse(template)
        text = "".join(words + (f"*{field}*" if field else "") for words, field, *_ in parts)
        return re.sub(r"--[\w-]+", r"`\g<0>`", text).replace("**", "* *").replace("|", r"\|")

    parts = [FINDINGS_HEAD]
    for topic, kinds in TOPICS.items():
        lines = ["Name | Class | Message | What settles it", "--- | --- | --- | ---"]
        for key, kind in sorted(kinds.items(), key=lambda each: each[1].grade != Grade.DOUBT):
            name, grade = f"`{key.partition('.')[0]}`", kind.grade.name.capitalize()
            lines.append(" | ".join([name, grade, shown(kind.message), shown(kind.remedy)]))
        parts.append(f"## {topic}\n\n" + "".join(f"| {line} |\n" for line in lines))
    return "\n".join(parts)


def camel_case(name: str) -> str:
    return name.title().replace("_", "")


def tidied(source: str) -> str:
    """Return `source` without unused imports, and formatted."""
    for task in (["check", "--select", "F401,I", "--fix"], ["format"]):
        command = [sys.executable, "-m", "ruff", *task, "--quiet", "--stdin-filename", KEYWORDS]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=True)
        source = done.stdout
    return source


def derived() -> dict[Path, str]:
    """Return what each derived file should hold."""
    return {
        KEYWORDS: keywords(),
        REFERENCE: reference(),
        ROOT / "docs/findings-list.md": findings(),
    }


if __name__ == "__main__":
    for path, text in derived().items():
        path.write_text(text, encoding="utf-8")
