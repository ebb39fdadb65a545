"""Decoding and the search for overlaps, against their rules applied to every two behaviours."""

from itertools import groupby, pairwise, permutations, product

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mouse_feats.behavior.decoding import Cut, decode
from mouse_feats.behavior.labels import VideoLabels, find_overlaps
from mouse_feats.data.bouts import Behavior

ACTIONS = "abc"
EVERY = [Behavior(*own) for own in product([1, 2, 7], [1, 2, 7], ACTIONS)]
BEHAVIORS = st.lists(st.sampled_from(EVERY), min_size=1, max_size=12, unique=True)
CUT = st.builds(
    Cut, st.sampled_from([0.25, 0.5, 0.7]), st.integers(0, 4), st.integers(0, 5), st.booleans()
)
OVERLAP = st.tuples(st.sampled_from("abcd"), st.sampled_from("abcd"), st.booleans())


def stretches(flags):
    groups = ([*own] for on, own in groupby(range(len(flags)), flags.__getitem__) if on)
    return [(own[0], own[-1] + 1) for own in groups]


def plain_decode(curves, cuts, undirected, overlapping):
    """At one frame a second."""
    behaviors, frames = sorted(curves), len(next(iter(curves.values())))

    def roles(b):
        return {b[:2], b[1::-1]} if b.action in undirected else {b[:2]}

    def rivals(a, b):
        return a.action != b.action and any(
            x == y and not {(a[2], b[2], s == t), (b[2], a[2], s == t)} & {*overlapping}
            for (x, s), (y, t) in product(roles(a), roles(b))
        )

    def long(b):
        cut, unknown = cuts[b.action], np.isnan([np.nan, *curves[b], np.nan])
        return [
            (start, stop)
            for start, stop in stretches(on[b])
            if stop - start >= cut.min_seconds
            or (cut.spares_cut and (unknown[start] or unknown[stop + 1]))
        ]

    on = {b: np.zeros(frames, bool) for b in behaviors}
    for frame in range(frames):
        margin = {b: curves[b][frame] - np.float32(cuts[b.action].threshold) for b in behaviors}
        for b in sorted((b for b in behaviors if margin[b] >= 0), key=lambda b: -margin[b]):
            on[b][frame] = not any(on[a][frame] and rivals(a, b) for a in behaviors)
    for b in behaviors:
        others, barred = [a for a in behaviors if rivals(a, b)], np.isnan(curves[b])
        for start, stop in (span for a in others for span in long(a)):
            barred[start:stop] = True
        for (_, start), (stop, _) in pairwise(stretches(on[b])):
            if stop - start <= cuts[b.action].merge_seconds and not barred[start:stop].any():
                for a in (b, *others):
                    on[a][start:stop] = a == b
    return sorted(((b, *span) for b in behaviors for span in long(b)), key=lambda bout: bout[1])


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    BEHAVIORS,
    st.fixed_dictionaries(dict.fromkeys(ACTIONS, CUT)),
    st.sets(st.sampled_from(ACTIONS)),
    st.lists(OVERLAP, max_size=4),
    st.integers(1, 70),
    st.integers(0, 2**32),
)
def test_decode_follows_the_plain_rules(behaviors, cuts, undirected, overlapping, chunk, seed):
    rng = np.random.default_rng(seed)
    levels = np.float32([np.nan, *[0] * 8, 0.25, 0.5, 0.7, 0.75, 1, 1])  # few, so that margins tie
    curves = {b: rng.choice(levels, 60).repeat(rng.integers(1, 4, 60))[:60] for b in behaviors}
    bouts = decode(curves, np.arange(61.0), cuts, undirected, overlapping, chunk)
    assert [bout[:3] for bout in bouts] == plain_decode(curves, cuts, undirected, overlapping)


@settings(deadline=None, derandomize=True)
@given(BEHAVIORS, st.integers(0, 2**32))
def test_overlaps_are_the_scored_frames_that_two_actions_share(behaviors, seed):
    rng = np.random.default_rng(seed)
    scored, on = rng.random(20) < 0.7, {b: rng.random(20) < 0.2 for b in behaviors}
    labels = VideoLabels(None, tuple(stretches(scored)), {b: stretches(on[b]) for b in on})
    assert find_overlaps([labels]) == sorted(
        {
            (a.action, b.action, a.target == b.target)
            for a, b in permutations(behaviors, 2)
            if a.agent == b.agent and a.action < b.action and (on[a] & on[b] & scored).any()
        }
    )
