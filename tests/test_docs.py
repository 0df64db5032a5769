"""The manual's examples run, its links lead somewhere, and its API reference matches the docstrings."""

import re
import sys
import types
from pathlib import Path

import pytest
import torch

import opcost
from tests.profiling.conftest import graphs as graphs
from tests.profiling.conftest import machine as machine
from tests.profiling.conftest import ticking as ticking
from tools import api_reference
from tools.public_names import public_names

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def path_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8"))], ids=path_of)
@pytest.mark.usefixtures("graphs", "ticking")
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    """From top to bottom, as one script, on fake clocks. An example that needs more is tagged `py`."""
    monkeypatch.setattr("opcost.training.meter.matrix_ceiling", lambda *_, convolutions: 1e9)
    text = page.read_text("utf-8")
    source = "".join(
        part if at % 2 else "\n" * (part.count("\n") + 1) for at, part in enumerate(EXAMPLE.split(text))
    )
    script, module = tmp_path / "example.py", types.ModuleType("example")
    script.write_text(source, "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        exec(compile(source, str(script), "exec"), vars(module))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=path_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [path for path in map(path_of, PAGES[1:]) if f"({path})" not in readme] == []


def test_the_contributors_pages_name_files_that_exist():
    text = "".join(page.read_text("utf-8") for page in PAGES if page.parent.name == "contributing")
    names = re.findall(r"`(\w+/[\w/]+\.py)`", text)
    missing = [
        name for name in names if not any((base / name).exists() for base in (ROOT, ROOT / "src/opcost"))
    ]
    assert names and missing == []


def test_the_api_reference_is_up_to_date():
    page = api_reference.PAGE.read_text("utf-8")
    assert page == api_reference.render(public_names()), "run `python -m tools.api_reference`"


def test_every_public_name_has_a_docstring():
    assert api_reference.undocumented(public_names()) == []


def test_a_new_public_function_is_listed_and_needs_a_docstring(monkeypatch):
    monkeypatch.setattr(opcost.functional, "__all__", [*opcost.functional.__all__, "cube"])
    monkeypatch.setattr(opcost.functional, "cube", lambda input: input**3, raising=False)
    assert "opcost.functional.cube" in api_reference.undocumented(public_names())
    assert "### `opcost.functional.cube`" in api_reference.render(public_names())
