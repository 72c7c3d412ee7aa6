"""The docs' examples run, and the docs name everything that is public."""

import doctest
import inspect
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import typer
from matplotlib import pyplot
from typer.testing import CliRunner

import streampca
from streampca import api, model, plotting
from streampca.cli.commands import app
from streampca.engine import machine
from streampca.estimator import pca, svd
from tests.examples import write_examples
from tests.helpers import ROOT, succeed

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
FOLLOWED = ["tutorial.md", "nightly.md"]  # which make their own data, and show all their output
WITH_OUTPUT = ["recipes.md", "relate.md", "serving.md"]  # other pages' consoles name other hosts
EXAMPLE = re.compile(
    r"```(sh|python|console(?=\n\$ streampca))\n(.*?)```|\| `(streampca fit [^`]+)` \|$",
    re.S | re.M,
)

COMMAND_AND_OUTPUT = re.compile(r"^\$ (.*)\n((?:[^$].*\n|\n)*)", re.M)


def text(name):
    return PAGES[name].read_text(encoding="utf-8")


@pytest.fixture
def _example_files(monkeypatch):
    monkeypatch.setattr(machine, "resident_bytes", lambda: 10**8)  # as in a fresh process
    write_examples()
    yield
    pyplot.close("all")


@pytest.mark.usefixtures("_example_files")
@pytest.mark.parametrize(
    "name", [name for name in PAGES if EXAMPLE.search(text(name)) and name not in FOLLOWED]
)
def test_examples_run(name):
    namespace = {}
    for language, block, in_a_table in EXAMPLE.findall(text(name)):
        if language == "python":
            exec(block, namespace)
            continue
        if language == "console":
            for line, shown in COMMAND_AND_OUTPUT.findall(block) if name in WITH_OUTPUT else ():
                assert_shows(stable(printed_by(line)), stable(shown))
            continue
        for line in (block or in_a_table).splitlines():
            program, *arguments = shlex.split(line, comments=True)
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert (program, result.exit_code) == ("streampca", 0), f"{line}\n{result.stderr}"


@pytest.mark.usefixtures("_example_files")
def test_the_examples_in_docstrings_run():
    streampca.reduce("data.h5", "scores.zarr", "model.h5", n_components=8)
    runner, shown = doctest.DocTestRunner(), set()
    for module in (api, model, pca, svd, plotting):
        for test in doctest.DocTestFinder().find(module, globs={"np": np, "streampca": streampca}):
            if test.examples:
                shown.add(test.name.removeprefix(f"{module.__name__}."))
                runner.run(test)
    assert runner.failures == 0
    functions = [name for name in streampca.__all__ if name.islower() and name[0] != "_"]
    methods = [name for name, each in vars(model.Model).items() if inspect.isfunction(each)]
    public = {*functions, *(f"Model.{name}" for name in methods if name[0] != "_")}
    assert shown == public | {"Model", "PCA", "IncrementalPCA", "TruncatedSVD"}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_page_shows_what_its_commands_print(name, monkeypatch, capsys):
    monkeypatch.setattr(machine, "resident_bytes", lambda: 10**8)
    namespace, compared = {}, 0
    page = text(name).partition("## Scheduling it")[0]
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if language == "toml":
            Path("job.toml").write_text(block)
        elif language == "python":
            exec(block, namespace)
        elif language == "text":
            assert capsys.readouterr().out == block
        else:
            for line, shown in COMMAND_AND_OUTPUT.findall(block):
                assert stable(printed_by(line)) == stable(shown), line
                compared += 1
    pyplot.close("all")
    assert compared == page.count("\n$ ") > 0


def printed_by(line):
    program, *arguments = shlex.split(line)
    assert program == "streampca"
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == (3 if "alert:" in result.stderr else 0), result.stderr
    return "".join(re.findall(r"(?m)^(?:alert|warning): .*\n", result.stderr)) + result.stdout


def assert_shows(printed, shown):
    """A page may leave lines out, and marks where with three dots."""
    pattern = "".join("(.*\n)+" if line == "..." else re.escape(line) + "\n" for line in shown)
    assert re.fullmatch(pattern, "\n".join([*printed, ""])), "\n".join(printed)


def stable(output):
    """Without what depends on the machine: times, memory, the kernel, and digests of last bits."""
    lines = [
        line for line in output.strip().splitlines() if not line.startswith(("Took", "Kernel"))
    ]
    return [re.sub(r"\b[0-9a-f]{16}\b|^[\d-]{10} \d\d:\d\d", "ID", line.rstrip()) for line in lines]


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
