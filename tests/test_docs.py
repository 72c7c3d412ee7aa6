"""The docs' examples run, and the docs name everything that is public."""

import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

import streampca
from streampca.cli.commands import app
from streampca.engine import machine
from tests.examples import write_examples
from tests.helpers import ROOT, succeed

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
EXAMPLE = re.compile(r"```(sh|python)\n(.*?)```|\| `(streampca fit [^`]+)` \|$", re.S | re.M)


def text(name):
    return PAGES[name].read_text(encoding="utf-8")


@pytest.fixture
def _example_files(monkeypatch):
    monkeypatch.setattr(machine, "resident_bytes", lambda: 10**8)  # as in a fresh process
    write_examples()


@pytest.mark.usefixtures("_example_files")
@pytest.mark.parametrize("name", [name for name in PAGES if EXAMPLE.search(text(name))])
def test_examples_run(name):
    namespace = {}
    for language, block, in_a_table in EXAMPLE.findall(text(name)):
        if language == "python":
            exec(block, namespace)
            continue
        for line in (block or in_a_table).splitlines():
            program, *arguments = shlex.split(line, comments=True)
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert (program, result.exit_code) == ("streampca", 0), f"{line}\n{result.stderr}"


@pytest.mark.usefixtures("_example_files")
def test_every_command_option_and_summary_key_is_documented():
    names = set(succeed("reduce data.h5 -k 2 -o scores.npy"))
    for name, command in typer.main.get_command(app).commands.items():
        flags = (flag for option in command.params for flag in option.opts + option.secondary_opts)
        names |= {name, *(flag for flag in flags if flag.startswith("-"))}
    manual = text("commands.md") + text("options.md")
    assert [name for name in names if not re.search(f"`{name}[` ]", manual)] == []


def test_every_public_name_is_documented():
    names = [name for name in streampca.__all__ if getattr(streampca, name) and name[0] != "_"]
    assert [name for name in names if not re.search(rf"\b{name}\b", text("python.md"))] == []


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text(name)):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
