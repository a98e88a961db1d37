"""The manual stays true to the catalogs, to its own pages and to the command line."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from autotune.cli.main import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yield each relative link as a file and an anchor."""
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path if path else page), anchor


def commands(page):
    """Return the `autotune` commands in a page's code blocks and code spans."""
    blocks = "\n".join(FENCED.findall(page.read_text("utf-8"))).replace("\\\n", " ")
    spans = re.findall(r"`([^`]+)`", prose(page))
    return [line for line in (*blocks.splitlines(), *spans) if line.startswith("autotune ")]


def unknown_words(line):
    """Return the subcommand or the flags of a command line that the program lacks."""
    words = shlex.split(line.partition(" | ")[0], comments=True)[1:]
    command = get_command(app)
    while words and hasattr(command, "commands") and words[0][0].isalpha():
        name = words.pop(0)
        if name not in command.commands:
            return [name]
        command = command.commands[name]
    known = {"--help", *(flag for p in command.params for flag in (*p.opts, *p.secondary_opts))}
    return [flag for flag in re.findall(r"--\w[\w-]*", " ".join(words)) if flag not in known]


@pytest.mark.parametrize("name", ["knobs", "thresholds"])
def test_a_generated_page_is_current(name):
    script = runpy.run_path(str(ROOT / "docs" / f"{name}.py"))
    assert script["PAGE"].read_text("utf-8") == script["render"](), "Run `make docs`."


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(PAGES[0])}


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), f"{file.name} has no #{anchor}"


@each_page
def test_commands_exist(page):
    assert not {line: words for line in commands(page) if (words := unknown_words(line))}


@pytest.mark.parametrize(
    ("line", "unknown"),
    [
        ("autotune tune m.onnx --budget 2m  # not --this", []),
        ("autotune status DIR [--budget T]", ["--budget"]),
        ("autotune kernels list --cases x", ["--cases"]),
        ("autotune kernels lisst", ["lisst"]),
    ],
)
def test_a_wrong_command_is_noticed(line, unknown):
    assert unknown_words(line) == unknown
