"""Probabilities, embeddings, bout rules and tracks in memory. All the mice are simulated."""

import tempfile
import tracemalloc
from dataclasses import replace
from itertools import groupby

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import mouse_feats as mf
from mouse_feats.behavior.decoding import Cut, decode
from mouse_feats.data.bouts import Behavior
from mouse_feats.data.provenance import read_provenance
from mouse_feats.data.simulate import simulate_recording

pytestmark = pytest.mark.filterwarnings("ignore::mouse_feats.DataWarning")
PARTS = ["nose", "ear_left", "ear_right", "tail_base"]
QUIET = {"progress": False}
KEYS = ["video_id", "agent_id", "target_id", "frame"]


def recording(k, **options):
    how = {"seconds": 30, "fps": 15, "bodyparts": PARTS, "lab_id": "AB"[k % 2]}
    how |= {"labeled": ["chase", "rear"], "rates": {"chase": 6, "rear": 6}}
    return simulate_recording(seed=k, video_id=k, **how | options)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A run with folds, and a split of its own videos and of new ones that are each odd."""
    root = tmp_path_factory.mktemp("study")
    mf.write_dataset(root, map(recording, range(1, 7)))
    late, uneven, both, idle = recording(11), recording(12, fps=47), recording(13), recording(14)
    late.tracks.xy[:100, 1] = np.nan
    times = np.sort(np.random.default_rng(0).uniform(0, 30, len(uneven.tracks.xy)))
    names = {"video_name": "=cage", "mouse1_name": "red", "mouse2_name": "007"}
    odd = [
        replace(late, row=late.row | names),
        replace(uneven, times=times - times[0]),
        replace(both, row=both.row | {"undirected_actions": ["chase"]}),
        replace(idle, row=idle.row | {"behaviors_labeled": ["mouse1,self,dig"]}, bouts=None),
    ]
    mf.write_dataset(root, [recording(1), recording(2), *odd], "test")
    small = {"model": {"width": 16, "depth": 2, "members": 2}, "steps": 80, "lr": 0.02}
    windows = {"frames_in_window": 31, "window_len_seconds": 3}
    mf.train(root, root / "run", small, folds=2, features_config=windows, **QUIET)
    return root


@pytest.fixture(scope="module")
def table(study):
    return mf.predict_proba(study / "run", study, **QUIET)


RULES = {"threshold": {"chase": 0.2}, "min_seconds": 0.4, "merge_seconds": {"all": 1, "rear": 3}}


@pytest.mark.parametrize("options", [{}, RULES, {"kaggle": True}])
def test_probabilities_give_exactly_the_bouts_of_predict(study, table, tmp_path, options):
    run = study / "run"
    bouts = mf.predict(run, study, probabilities=tmp_path, **options, **QUIET)
    assert bouts["action"].nunique() == 2
    for source in (table, tmp_path):
        assert_frame_equal(again := mf.to_bouts(source, run, **options), bouts, check_exact=True)
        assert read_provenance(again) == read_provenance(bouts)
    files = [pd.read_parquet(path) for path in tmp_path.iterdir()]
    rows = pd.concat(files).sample(frac=1, random_state=0).sort_values("video_id", kind="stable")
    for bare in (rows, pd.read_parquet(tmp_path).sort_values("video_id")):
        assert_frame_equal(mf.to_bouts(bare, run, **options), bouts, check_exact=True)


def test_the_table_says_what_is_unknown(study, table):
    assert not table.duplicated(KEYS).any()
    assert set(table["video_id"]) == {1, 2, 11, 12, 13}
    late = table.query("video_id == 11 and agent_id == 'mouse1'")
    alone, pair = (late[late["target_id"] == target] for target in ("self", "mouse2"))
    assert pair["chase"].isna().tolist() == [True] * 100 + [False] * 350
    assert pair["rear"].isna().all()
    assert alone["rear"].between(0, 1).all()
    np.testing.assert_allclose(pair["time_s"], np.arange(450) / 15)
    assert table.groupby("video_id")["fold"].max().gt(0).tolist() == [True] * 2 + [False] * 3


def test_a_threshold_keeps_the_frames_that_reach_it(study, table):
    rows = table.query("video_id == 12").drop(columns="chase")
    bouts = mf.to_bouts(rows, study / "run", threshold=0.3).itertuples()
    found = {(b.agent_id, t) for b in bouts for t in range(b.start_frame, b.stop_frame)}
    assert found == {*map(tuple, rows.query("rear >= 0.3")[["agent_id", "frame"]].to_numpy())}
    assert found


def test_bouts_of_a_table_that_lost_its_attrs_are_reported(study, table, tmp_path):
    bare = table.copy()
    bare.attrs = {}
    whole, less = (mf.to_bouts(own, study / "run", **RULES) for own in (table, bare))
    assert mf.score(study, less).mean_f1 == mf.score(study, whole).mean_f1
    methods = mf.report(study, less, tmp_path / "report.html", run=study / "run", **QUIET).methods
    assert "at least 0.2 for chase; gaps of up to 1 s for chase and 3 s for rear bridged" in methods
    assert "a length of at least 0.4 s" in methods


def test_the_shell_takes_rules_and_refuses_wrong_ones(study, cli, tmp_path):
    command = f"predict {study}/run {study}"
    cli(f"{command} --threshold chase=0.2 --min-seconds 0.4 --merge-seconds rear=3,1")
    wanted = mf.predict(study / "run", study, **RULES, **QUIET)
    assert_frame_equal(
        mf.read_bouts("bouts.csv").iloc[:, :9], wanted.iloc[:, :9], check_dtype=False
    )
    cli(f"{command} --threshold chace=0.2", "Did you mean 'chase'")
    cli(f"{command} --threshold 60", "from 0 to 1")
    cli(f"{command} --min-seconds nan", "of seconds")
    pd.DataFrame({"mine": [1]}).to_parquet(tmp_path / "1.parquet")
    cli(f"{command} --probabilities .", "holds 1.parquet")


def test_wrong_tables_are_refused(study, table):
    other = mf.load_run(study / "run")
    other.learnt.tuning.pooled["rear"].threshold = 0.123
    with pytest.raises(mf.DataError, match="from another run"):
        mf.to_bouts(table, other)
    for wrong, said in [
        (table.drop(columns="lab_id"), "lab_id"),
        (table.drop(columns=["chase", "rear"]), "no column for"),
        (table.assign(chase="high"), "text among its numbers"),
        (table.assign(frame=table["frame"] - 1), "out of range"),
        (table.assign(chase=100 * table["chase"]), "outside 0 to 1"),
        ([table], "A list holds no"),
        (pd.concat([table, table]), "twice"),
    ]:
        with pytest.raises(mf.DataError, match=said):
            mf.to_bouts(wrong, study / "run")


@pytest.mark.parametrize("function", [mf.predict, mf.predict_proba, mf.embed])
def test_tracks_in_memory_equal_files_and_write_nothing(study, tmp_path, monkeypatch, function):
    made = [recording(1), replace(recording(21), row=recording(21).row | {"video_id": 2})]
    bare = [{"lab_id": "B", "frames_per_second": 15, "video_id": k} for k in (1, 2)]
    files = mf.write_dataset(tmp_path, map(mf.Recording, bare, (one.tracks for one in made)))
    wanted = function(study / "run", files, **QUIET)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    tracks = [mf.Tracks(one.tracks.xy[:, ::-1].astype(float), (2, 1), PARTS) for one in made]
    assert_frame_equal(function(study / "run", tracks, fps=15, lab="B", **QUIET), wanted)
    assert sorted(tmp_path.rglob("*")) == before


def test_one_recordings_probabilities_never_replace_anothers(study, tmp_path):
    how = {"fps": 15, "probabilities": tmp_path, **QUIET}
    for _ in range(2):
        mf.predict(study / "run", recording(1).tracks, **how)
    kept = (tmp_path / "1.parquet").read_bytes()
    with pytest.raises(mf.DataError, match="another recording"):
        mf.predict(study / "run", recording(2).tracks, **how)
    assert (tmp_path / "1.parquet").read_bytes() == kept


def test_wrong_tracks_are_refused(study):
    tracks = recording(1).tracks
    for wrong, options, said in [
        (tracks, {}, "Pass fps="),
        (tracks, {"fps": 0}, "fps"),
        (tracks, {"fps": 15, "facts": "f.csv"}, "take no facts"),
        (replace(tracks, mice=("a", "b")), {"fps": 15}, "Number them"),
        (replace(tracks, xy=tracks.xy * np.inf), {"fps": 15}, "infinite"),
        (replace(tracks, bodyparts=tuple("abcd")), {"fps": 15}, "Tracks 1 shares too little"),
        (replace(tracks, mice=(0, 1)), {"fps": 15}, "Number them"),
        ({5: tracks}, {"fps": 15}, "A dict is not"),
        ([tracks, "pose.csv"], {"fps": 15}, "some are not"),
    ]:
        with pytest.raises(mf.DataError, match=said):
            mf.predict(study / "run", wrong, **options, **QUIET)


def test_every_video_is_embedded_by_one_network_whatever_its_fold(study):
    run, videos = mf.load_run(study / "run"), mf.load_dataset(study, "train")
    every = mf.embed(run, videos, hz=3, **QUIET)
    assert every["frame"].iloc[:90].tolist() == [*range(0, 450, 5)]
    assert every.filter(like="embedding_").shape[1] == 2 * 16
    alone = replace(run, networks=run.networks[:1] * 2)
    assert_frame_equal(mf.embed(alone, videos, hz=3, **QUIET), every)


def test_memory_does_not_grow_with_the_videos(study, tmp_path):
    one, run, peaks = recording(31, seconds=240), mf.load_run(study / "run"), []
    copies = [replace(one, row=one.row | {"video_id": k}) for k in range(12)]
    videos = mf.write_dataset(tmp_path, copies)
    for count in (1, 2, 12):  # the first warms the caches
        tracemalloc.start()
        mf.predict(run, videos[:count], probabilities=tmp_path / "p", min_seconds=99, **QUIET)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    one_video = 4 * 3600 * 4 + 3600 * 8  # bytes of its four curves and its times
    assert peaks[2] - peaks[1] < 3 * one_video


def drawn(text, cut, fps=10):
    """Decode frames drawn as letters: `#` passes, `.` does not, and `?` is unknown."""
    p = np.float32([{"#": 0.7, ".": 0.1, "?": np.nan}[letter] for letter in text])
    bouts = decode({Behavior(1, 2, "a"): p}, np.arange(len(p) + 1) / fps, {"a": cut})
    return [(start, stop) for _, start, stop, _ in bouts]


@pytest.mark.parametrize(
    ("text", "cut", "wanted"),
    [
        ("###.##", Cut(0.7), [(0, 3), (4, 6)]),
        ("###.##", Cut(0.71), []),
        (".###.##", Cut(0.5, min_seconds=0.3), [(1, 4)]),
        ("#..#...#", Cut(0.5, merge_seconds=0.2), [(0, 4), (7, 8)]),
        ("#.#...##", Cut(0.5, min_seconds=0.3, merge_seconds=0.1), [(0, 3)]),
        ("##?##", Cut(0.5, merge_seconds=9), [(0, 2), (3, 5)]),
        ("..#..", Cut(0.5, merge_seconds=9), [(2, 3)]),
    ],
)
def test_rules_on_paper(text, cut, wanted):
    assert drawn(text, cut) == wanted


@given(st.text("#.?", min_size=1, max_size=30), st.integers(0, 5), st.integers(0, 5))
def test_rules_equal_edits_of_a_string(text, least, gap):
    edited = text
    for _ in range(len(text)):
        for length in range(1, gap + 1):
            edited = edited.replace(f"#{'.' * length}#", "#" * (length + 2))
    lengths = [len([*run]) for letter, run in groupby(edited) if letter == "#"]
    found = drawn(text, Cut(0.5, least / 30, gap / 30), fps=30)
    assert [stop - start for start, stop in found] == [n for n in lengths if n >= least]


@given(st.integers(0, 999), st.integers(0, 4), st.integers(0, 6))
def test_rules_never_make_rivals_overlap(seed, least, gap):
    p = np.random.default_rng(seed).random((3, 60), np.float32)
    curves = {Behavior(1, 2, action): own for action, own in zip("abc", p, strict=True)}
    busy = np.zeros(60)
    for _, start, stop, _ in decode(
        curves, np.arange(61.0), dict.fromkeys("abc", Cut(0.5, least, gap))
    ):
        assert stop - start >= least
        busy[start:stop] += 1
    assert busy.max() <= 1
