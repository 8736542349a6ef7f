"""The manual names only commands, options and pages that exist."""

import re
import shlex
from pathlib import Path

import pytest
import typer.main

from warpsmith.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_links(page):
    text, commands = page.read_text(), typer.main.get_command(app).commands
    code = "".join(re.findall(r"(?s)```sh\n(.*?)```", text)).replace("\\\n", " ")
    for line in re.findall(r"(?m)^warpsmith (.*)", code) + re.findall(r"'warpsmith (.*)'", code):
        name, *arguments = shlex.split(line, comments=True)
        assert commands[name].make_context(name, arguments).params, line
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", text)):
        file = page.parent / path if path else page
        assert file.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", file.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    assert all(f"({page.relative_to(ROOT)})" in PAGES[0].read_text() for page in PAGES[1:])
