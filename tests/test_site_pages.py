"""The site's API pages show every public name's signature, docstring and example."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import mouse_feats as mf

TOOLS = Path(__file__).parents[1] / "tools"
pages = SimpleNamespace(**runpy.run_path(str(TOOLS / "site_pages.py")))


def test_every_public_name_has_a_docstring_of_its_own():
    docs = {name: pages.public(name).__doc__ or "" for name in mf.__all__}
    # A dataclass with no docstring gets its signature as one.
    assert [name for name, doc in docs.items() if not doc or doc.startswith(f"{name}(")] == []


def test_every_public_name_has_a_section_with_an_example(tmp_path):
    assert set(mf.__all__) - set(pages.examples()) == set(), "Use these in a visible cell"
    pages.write_pages(tmp_path)
    cells = [c for path in tmp_path.iterdir() for c in json.loads(path.read_text())["cells"]]
    text = "\n".join("".join(cell["source"]) for cell in cells)
    assert all(f"## {name}\n\n```python\nmf.{name}(" in text for name in mf.__all__)
    assert "    bodyparts: tuple[str, ...],\n" in text
    assert "    resume: bool = False,\n" in text


def test_a_variable_or_an_import_is_no_example():
    source = "from mouse_feats import train\nscore = run.predict()\nmf.report(score)"
    assert list(pages.uses(source, {"train"})) == [("report", True)]


@pytest.mark.parametrize(
    ("first", "kept"),
    [
        ("# Title\n\n> Purpose.\n\nOne.\n\nTwo.", ["One.\n\nTwo."]),
        ("# Title\n\nOne.", ["One."]),
        ("# Title\n\n> Purpose.", []),
        ("# Two words", []),
    ],
)
def test_the_text_under_a_title_reaches_the_site(tmp_path, first, kept):
    source, prepared = tmp_path / "source.ipynb", tmp_path / "prepared.ipynb"
    source.write_text(json.dumps({"cells": [pages.markdown(first)]}))
    prepared.write_text(pages.page("Title", []))
    pages.restore_opening(source, prepared)
    assert ["".join(cell["source"]) for cell in pages.read(prepared)["cells"][1:]] == kept


def test_sync_refreshes_a_stale_table_and_then_leaves_it(tmp_path):
    pytest.importorskip("nbdev")
    refresh = runpy.run_path(str(TOOLS / "nb.py"))["refresh_tables"]
    fresh = (pages.NBS / "guides/commands.ipynb").read_text(encoding="utf-8")
    (path := tmp_path / "commands.ipynb").write_text(fresh.replace("--folds", "--gone"), "utf-8")
    refresh(path)
    assert "--folds K" in (text := path.read_text("utf-8"))
    assert "--gone" not in text
    refresh(path)
    assert path.read_text("utf-8") == text
