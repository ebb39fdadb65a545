import argparse
import json
import re
from pathlib import Path

import pytest
from released.interface import arguments, flags, lacking, offered, pinned


def test_all_that_was_released_is_still_offered():
    assert pinned()
    assert not lacking(pinned(), offered())


def test_all_that_is_offered_is_pinned():
    new = lacking(offered(), pinned())
    assert not new, "If these are to be kept for good, run `python tests/released/interface.py`"


def test_all_that_the_guides_show_is_pinned():
    nbs, known, shown = Path(__file__).parents[1] / "nbs", pinned(), set()
    for path in [nbs / "index.ipynb", *nbs.glob("guides/*.ipynb"), *nbs.glob("tutorials/*.ipynb")]:
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells)
        text = text.replace("from mouse_feats.cli import reference", "")  # hidden from readers
        for module, names in re.findall(
            r"from (mouse_feats[\w.]*) import \(?([\w, \n]+?)[)`\n]", text
        ):
            shown |= {(module, name) for name in re.findall(r"\w+", names)}
        shown |= {("mouse_feats", name) for name in re.findall(r"\bmf\.(\w+)", text)}
    assert len(shown) > 40
    assert not {
        (module, name)
        for module, name in shown
        if name not in known.get(module, ())
        and f"{module.removeprefix('mouse_feats.')}.{name}" not in known
    }


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda a, b=1, new=0, *, c=2, more=3: 0, False),
        (lambda a=0, b=1, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, True),
        (lambda b, a=1, *, c=2: 0, True),
        (lambda a, new=0, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=5, *, c=2: 0, True),
        (lambda a, b=1: 0, True),
        (lambda a, b=1, *, c=2, new: 0, True),
    ],
)
def test_a_changed_signature_counts_if_it_breaks_a_caller(later, breaks):
    released = arguments(lambda a, b=1, *, c=2: 0)
    assert bool(lacking({"f": released}, {"f": arguments(later)})) == breaks


RELEASED = {"data": {}, "bouts": {}, "--to": {"choices": "ab"}, "--fps": {"type": float}}
RELEASED |= {"--out": {"default": "x"}, "--top": {"type": int, "required": True}}


def command(given):
    parser = argparse.ArgumentParser()
    for flag, options in given.items():
        if options is not None:
            parser.add_argument(flag, **options)
    return dict(flags(parser))


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (RELEASED | {"--to": {"choices": "abc"}, "more": {"nargs": "?"}}, False),
        (RELEASED | {"--top": {"type": float}}, False),
        (RELEASED | {"--to": {"choices": "a"}}, True),
        (RELEASED | {"--to": None, "--as": {"choices": "ab"}}, True),
        (RELEASED | {"--to": {"choices": "ab", "required": True}}, True),
        (RELEASED | {"--fps": {"type": int}}, True),
        (RELEASED | {"--out": {"default": "y"}}, True),
        (RELEASED | {"more": {}}, True),
        ({"bouts": {}} | RELEASED, True),
    ],
)
def test_a_changed_command_counts_if_it_breaks_a_script(later, breaks):
    assert bool(lacking(command(RELEASED), command(later))) == breaks
