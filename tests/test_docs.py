"""The manual's links lead somewhere, and its command lines are ones that `rayloom` takes."""

import re
import shlex
from pathlib import Path

import pytest

from deployments import cli
from deployments.config.models import parse_models
from deployments.local.listener import Listener
from deployments.own_imports import PACKAGES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
PARSER = cli.make_parser()


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_its_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_the_files_that_it_names_exist(page):
    folders = "|".join([*PACKAGES, "rayloom", "perf", "harness", "tests", "monitoring"])
    named = re.findall(rf"`((?:{folders})/[\w/.]*)`", page.read_text())
    named += [f"perf/{name}.py" for name in re.findall(r"-m perf\.(\w+)", page.read_text())]
    assert [path for path in named if not (ROOT / path).exists()] == []


@each_page
def test_its_commands_are_taken(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    for name, settings in re.findall(r"```yaml\n# (\w+\.yaml)\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(settings)
    scripts = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    for line in re.findall(r"^(?:\w+=\S+ )?rayloom (?!--version)(.*?)&?$", scripts, re.MULTILINE):
        settings = vars(PARSER.parse_args(shlex.split(line, comments=True)))
        if settings.pop("command") == "serve":
            assert parse_models(Listener.other_than_its_own(settings))


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}
