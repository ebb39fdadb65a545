import argparse

import pytest
from released.interface import arguments, flags, lacking, offered, pinned


def test_all_that_was_released_is_still_offered():
    assert pinned()
    assert not lacking(pinned(), offered())


def test_all_that_is_offered_is_pinned():
    new = lacking(offered(), pinned())
    assert not new, "If these are to be kept for good, run `python tests/released/interface.py`"


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda a, b=1, new=0, *, c=2, more=3: 0, False),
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


@pytest.mark.parametrize(
    ("flag", "options", "breaks"),
    [
        ("--to", {"choices": "abc"}, False),
        ("--to", {"choices": "a"}, True),
        ("--as", {"choices": "ab"}, True),
        ("--to", {"choices": "ab", "required": True}, True),
    ],
)
def test_a_changed_flag_counts_if_it_breaks_a_script(flag, options, breaks):
    released, later = argparse.ArgumentParser(), argparse.ArgumentParser()
    released.add_argument("--to", choices="ab")
    later.add_argument(flag, **options)
    assert bool(lacking(dict(flags(released)), dict(flags(later)))) == breaks
