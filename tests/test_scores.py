import io
import itertools
import json
import subprocess
import sys
import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.data.bouts import BOUT_COLUMNS, write_bouts
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording, write_dataset
from mouse_feats.review.ethogram import plot_ethogram
from mouse_feats.scoring.kaggle import _kaggle_scores, mabe_score
from mouse_feats.scoring.metrics import _match_bouts
from mouse_feats.scoring.scores import COUNT_COLUMNS, Scores, score

LABELED = [
    "mouse1,mouse2,attack",
    "mouse2,mouse1,huddle",
    "mouse1,mouse2,huddle",
    "mouse2,self,rear",
]
TRACKS = Tracks(np.zeros((100, 2, 1, 2), np.float32), (1, 2), ("nose",))


def table(*rows):
    return pd.DataFrame(rows, columns=BOUT_COLUMNS)


def attack(video_id, start, stop):
    return video_id, "mouse1", "mouse2", "attack", start, stop


def dataset(root, labels, **facts):
    """Videos of 100 frames at 10 fps, with `labels` by id."""
    row = {"lab_id": "A", "frames_per_second": 10, "behaviors_labeled": LABELED}
    row |= {"undirected_actions": ["huddle"], **facts}
    recordings = [Recording({**row, "video_id": k}, TRACKS, own) for k, own in labels.items()]
    return write_dataset(root, recordings, "test")


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    labels = {1: table(attack(1, 0, 10)), 2: table(attack(2, 0, 10)), 3: table(), 4: None}
    return dataset(tmp_path_factory.mktemp("videos"), labels)


spans = st.tuples(st.integers(0, 99), st.integers(0, 40)).map(lambda s: (s[0], s[0] + s[1]))
behaviors = st.sampled_from(
    [(a, b, action) for a, b in ((1, 2), (2, 1)) for action in ("attack", "huddle")]
    + [(1, 1, "rear"), (2, 2, "rear")]
)
bout_lists = st.lists(st.tuples(behaviors, spans).map(lambda b: (1, *b[0], *b[1])), max_size=12)


@given(bout_lists, bout_lists, st.lists(spans, max_size=3))
def test_counts_equal_those_of_listed_frames(tmp_path_factory, truth, predicted, scored):
    scored = [(50, 55), *scored]
    videos = dataset(tmp_path_factory.mktemp("v"), {1: table(*truth)}, scored_frames=scored)

    def frames(bouts):
        return {
            (action, frame)
            for _, agent, _, action, start, stop in bouts
            if action == "huddle" or (agent, action) in ((1, "attack"), (2, "rear"))
            for frame in range(start, min(stop, 100))
            if any(a <= frame < b for a, b in scored)
        }

    true, said = frames(truth), frames(predicted)
    counts = score(videos, table(*predicted)).counts.set_index("action")
    for column, expected in (("tp", true & said), ("fp", said - true), ("fn", true - said)):
        assert Counter(counts[column].to_dict()) == Counter(action for action, _ in expected)


def test_an_empty_video_counts_and_an_unlabelled_one_does_not(videos, tmp_path):
    write_bouts(table(attack(1, 0, 10), attack(3, 0, 5), attack(4, 0, 90)), tmp_path / "b.csv")
    scores = score(videos.root, tmp_path / "b.csv")
    result = json.loads(json.dumps(scores.to_dict(), allow_nan=False))
    assert [result["scores"][0][k] for k in ("precision", "recall")] == [10 / 15, 10 / 20]
    assert [row["f1"] for row in result["scores"]] == [20 / 35, None, None]
    assert (result["mean_f1"], result["videos"]) == (20 / 35, 3)
    assert "Mean F1 0.571 on 3 videos, 95% interval 0.000 to 1.000\nNote: Counted" in str(scores)
    assert "Left out, with no labels: videos 4." in scores.notes
    assert Scores(scores.counts[scores.counts["video_id"] == 1]).mean_f1 == 1


def test_labs_are_scored_apart(tmp_path):
    dataset(tmp_path, {1: table(attack(1, 0, 90))})
    both = dataset(tmp_path, {2: table(attack(2, 0, 10))}, lab_id="B")
    scores = score(both, table(attack(1, 0, 90)), actions=["attack"])
    assert scores.table[["lab_id", "f1"]].to_numpy().tolist() == [["A", 1], ["B", 0]]
    assert scores.mean_f1 == 0.5


def test_one_action_may_be_named_without_a_list(videos):
    scores = score(videos, bouts=videos.bouts(), actions="attack")
    assert set(scores.table["action"]) == {"attack"}


def runs(flags):
    """Each stretch of true `flags`, as a set of frames."""
    groups = itertools.groupby(range(len(flags)), flags.__getitem__)
    return [set(frames) for on, frames in groups if on]


def most_matches(truth, predicted, overlap):
    """By trying every assignment."""
    if not truth:
        return 0
    first, *rest = truth
    fits = [p for p in predicted if 100 * len(first & p) >= overlap * len(first | p)]
    taken = (1 + most_matches(rest, [q for q in predicted if q != p], overlap) for p in fits)
    return max([most_matches(rest, predicted, overlap), *taken])


masks = st.lists(st.integers(1, 12), max_size=14).map(
    lambda lengths: ([k % 2 == 1 for k, n in enumerate(lengths) for _ in range(n)] + [0] * 99)[:99]
)


@settings(max_examples=400)
@given(masks, masks, st.sampled_from([1, 10, 25, 50, 100]))
def test_matching_is_the_best_possible(truth, predicted, overlap):
    sets = runs(truth), runs(predicted)
    merged = ([(min(bout), max(bout) + 1) for bout in side] for side in sets)
    assert _match_bouts(*merged, overlap) == most_matches(*sets, overlap)


@given(masks, masks, st.lists(spans, max_size=3))
def test_bout_counts_equal_those_of_listed_frames(tmp_path_factory, truth, predicted, scored):
    scored = [(0, 30), *scored]
    seen = [any(a <= frame < b for a, b in scored) for frame in range(99)]
    labels, said = (
        table(*(attack(1, f, f + 1) for f in np.flatnonzero(mask))) for mask in (truth, predicted)
    )
    videos = dataset(tmp_path_factory.mktemp("v"), {1: labels}, scored_frames=scored)
    true, found = (runs(np.logical_and(mask, seen)) for mask in (truth, predicted))
    row = score(videos, said, actions=["attack"]).counts.iloc[0]
    assert (row["true_bouts"], row["predicted_bouts"]) == (len(true), len(found))
    assert row["predicted_seconds"] == pytest.approx(sum(map(len, found)) / 10)
    for overlap in (10, 25, 50):
        assert row[f"matched_{overlap}"] == most_matches(true, found, overlap)


def test_count_errors_of_opposite_sign_do_not_cancel(tmp_path):
    labels = {1: table(attack(1, 0, 9)), 2: table(*(attack(2, k, k + 5) for k in (0, 10, 20)))}
    said = table(attack(1, 0, 4), attack(1, 5, 9), attack(2, 0, 25), attack(3, 0, 5))
    scores = score(dataset(tmp_path, labels | {3: table()}), said, actions=["attack"])
    assert scores.table.loc[0, ["count_bias", "count_error"]].tolist() == [0, (1 + 2 + 1) / 4]
    assert "count_error" in repr(scores)


def test_figures_on_paper_with_mixed_frame_rates(tmp_path):
    dataset(tmp_path, {1: table(attack(1, 0, 20), attack(1, 40, 60)), 2: table(attack(2, 0, 10))})
    videos = dataset(tmp_path, {3: table(attack(3, 0, 100))}, frames_per_second=50)
    # True: 4, 1 and 2 s. Predicted: 1.2, 1 and 0.5 s, at overlaps of 0.5, 0.1, 1 and 0.25.
    said = table(attack(1, 0, 10), attack(1, 40, 42), attack(2, 0, 10), attack(3, 0, 25))
    row = score(videos, said).table.iloc[0]
    assert row[["bout_f1_10", "bout_f1_25", "bout_f1_50"]].tolist() == [1, 3 / 4, 2 / 4]
    assert (row["time_bias"], row["count_bias"]) == (pytest.approx(2.7 / 7 - 1), 0)
    assert row["time_r"] == pytest.approx(np.corrcoef([4, 1, 2], [1.2, 1, 0.5])[0, 1])
    assert np.isnan(row["time_r_low"])


def test_another_animals_bout_is_no_match(tmp_path):
    both = ["mouse1,mouse2,attack", "mouse2,mouse1,attack"]
    videos = dataset(tmp_path, {1: table(attack(1, 0, 20))}, behaviors_labeled=both)
    row = score(videos, table((1, 2, 1, "attack", 0, 20))).table.iloc[0]
    assert (row["bout_f1_10"], row["time_bias"]) == (0, 0)


def test_an_action_that_never_happened_has_no_bias(videos):
    result = score(videos, table((1, 2, 2, "rear", 0, 9)), actions=["rear"]).to_dict()
    row = json.loads(json.dumps(result, allow_nan=False))["scores"][0]
    assert [row[k] for k in ("bout_f1_10", "time_bias", "time_r")] == [0, None, None]


def simulated_counts(rng, videos, labs="A", actions="a"):
    """Videos of unequal worth, from a model whose pooled F1 is 0.6 in the long run."""
    keys = [
        (lab, k * videos + v, a)
        for k, lab in enumerate(labs)
        for v in range(videos)
        for a in actions
    ]
    frames = rng.gamma(2, 200, len(keys)).astype(int) + 1
    hits = rng.binomial(frames, rng.beta(6, 4, len(keys)))
    counts = pd.DataFrame(keys, columns=COUNT_COLUMNS[:3])
    return counts.assign(tp=hits, fp=frames - hits, fn=frames - hits)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "least"), [(3, 0.65), (5, 0.85), (10, 0.9), (40, 0.92)])
def test_intervals_cover_the_true_score(size, least):
    rng = np.random.default_rng(0)
    found = [Scores(simulated_counts(rng, size)).mean_f1_interval for _ in range(400)]
    covered = np.mean([low <= 0.6 <= high for low, high in found])
    print(f"{size} videos: {covered:.1%}")
    assert least <= covered <= 0.98


def test_intervals_equal_those_of_a_plain_bootstrap():
    rng = np.random.default_rng(0)
    counts = simulated_counts(rng, 100, labs="AB", actions="ab")
    cube = counts[["tp", "fp", "fn"]].to_numpy().reshape(2, 100, 2, 3)
    sums = np.array(
        [[lab[rng.integers(100, size=100)].sum(0) for lab in cube] for _ in range(4000)]
    )
    f1 = (2 * sums[..., 0] / (sums.sum(-1) + sums[..., 0])).reshape(-1, 4)
    scores = Scores(counts)
    # Chance alone moves the two bootstraps' ends apart by about 0.002.
    expected = np.quantile(f1, [0.025, 0.975], axis=0).T
    np.testing.assert_allclose(scores.table[["f1_low", "f1_high"]], expected, atol=0.006)
    expected = np.quantile(f1.mean(1), [0.025, 0.975])
    np.testing.assert_allclose(scores.mean_f1_interval, expected, atol=0.002)
    assert Scores(counts[::-1]).mean_f1_interval == scores.mean_f1_interval


def test_few_videos_and_rare_actions_get_no_interval():
    counts = simulated_counts(np.random.default_rng(0), 12, actions="abc")
    counts.loc[(counts["action"] == "c") & (counts["video_id"] > 0), ["tp", "fp", "fn"]] = 0
    scores = Scores(counts)
    assert scores.table["f1_low"].isna().tolist() == [False, False, True]
    assert scores.mean_f1_interval[0] < scores.mean_f1 < scores.mean_f1_interval[1]
    two = Scores(counts[counts["video_id"] < 2])
    assert two.to_dict()["mean_f1_interval"] == [None, None]
    assert "fewer than 3 videos has no interval" in str(two)
    assert "may be too narrow" in str(Scores(counts[counts["video_id"] < 5]))
    assert np.isnan(Scores(counts[:0]).mean_f1)


def test_a_mean_over_labs_never_gets_the_interval_of_a_mean_over_rows():
    said = table(
        *(attack(v, 0, 10) for v in range(3)), *((v, 1, 2, "x", 0, 9) for v in range(3, 6))
    )
    truth = pd.concat([said, table(*((v, 1, 2, a, 20, 30) for v in range(3) for a in "yz"))])
    listed = [f"1,2,{action}" for action in ("attack", "x", "y", "z")]
    rows = [{"lab_id": v // 3, "video_id": v, "behaviors_labeled": listed} for v in range(6)]
    scores = _kaggle_scores(truth, said, pd.DataFrame(rows))
    low, high = scores.mean_f1_interval
    assert scores.mean_f1 == pytest.approx(2 / 3)
    assert np.isnan(low) or (low, high) == pytest.approx((2 / 3, 2 / 3))


def test_out_of_fold_videos_count_and_are_announced(videos):
    said = table(attack(1, 0, 10), attack(2, 0, 5))
    scores = score(videos, said.assign(trained_on=False, out_of_fold=[True, False]))
    assert (scores.mean_f1, scores.out_of_fold) == (30 / 35, (1,))
    assert json.loads(json.dumps(scores.to_dict()))["out_of_fold"] == [1]
    assert "on 2 videos (1 out of fold)" in str(scores)
    assert "Out of fold: 1" in scores.notes[-1]
    assert "nothing says that they were predicted" in scores.notes[0]


def test_text_fits_a_terminal(tmp_path):
    action = "an_action_with_a_long_name"
    labels = {v: table((v, 1, 2, action, 0, 1 + v)) for v in range(6)}
    facts = {"lab_id": "CalMS21_supplemental", "behaviors_labeled": [f"1,2,{action}"]}
    said = table(*((v, 1, 2, action, 0, 90 - v * v) for v in range(6)))
    text = str(score(dataset(tmp_path, labels, undirected_actions=[], **facts), said))
    assert text.count(action) == 4
    assert max(map(len, text.splitlines())) <= 100


def test_no_predictions_score_zero(videos):
    assert score(videos, table()).mean_f1 == 0
    assert mabe_score(videos.bouts(), table(), videos) == 0
    assert score(videos.subset([3]), table()).to_dict()["mean_f1"] is None


@pytest.mark.parametrize(
    ("flags", "include", "f1", "trained", "message"),
    [
        ([True, False], False, 10 / 15, (), "Left out, as the model was trained on them: videos 1"),
        ([True, False], True, 30 / 35, (1,), "Too good"),
        ([True, True], False, 30 / 35, (1, 2), "Too good"),
    ],
)
def test_training_videos_are_announced(videos, flags, include, f1, trained, message):
    predicted = table(attack(1, 0, 10), attack(2, 0, 5)).assign(trained_on=flags)
    with pytest.warns(DataWarning, match="trained on"):
        scores = score(videos, predicted, include_trained=include)
    assert (scores.mean_f1, scores.trained_on) == (f1, trained)
    assert message in str(scores)
    with pytest.warns(DataWarning, match="trained on"):
        assert mabe_score(videos.bouts(), predicted, videos) == 30 / 35


def test_nothing_is_dropped_in_silence(videos):
    with pytest.raises(DataError, match=r"video 9, which .*test\.csv lacks"):
        score(videos, table(attack(9, 0, 1)))
    with pytest.warns(DataWarning, match="videos 9"):
        mabe_score(videos.bouts(), table(attack(9, 0, 1)), videos)
    with pytest.warns(DataWarning, match="Did you mean 'attack'"):
        score(videos, table((1, 1, 2, "Attack", 0, 1)))
    with pytest.warns(DataWarning, match="after the last frame of videos 1"):
        score(videos, table(attack(1, 10**12, 10**13)))
    assert "predicted bouts of attack (1)" in str(score(videos, table((1, 2, 1, "attack", 0, 1))))
    with pytest.raises(DataError, match="Did you mean 'rear'"):
        score(videos, table(), actions=["rears"])
    with pytest.raises(DataError, match="no labelled video"):
        score(videos.subset([4]), table())


def test_mabe_score_matches_the_competition(shared):
    lines = (shared / "expected/mabe_scores.jsonl").read_text().splitlines()
    assert lines
    for case in map(json.loads, lines):
        bouts = [pd.DataFrame(case[k], columns=case["columns"]) for k in ("truth", "predicted")]
        inputs = *bouts, pd.DataFrame(case["videos"])
        if "error" in case:
            with pytest.raises(DataError, match=case["error"]):
                mabe_score(*inputs)
            continue
        assert mabe_score(*inputs) == pytest.approx(case["score"], abs=1e-9)
        expected = {(lab, a): f1 for lab, own in case["per_lab"].items() for a, f1 in own.items()}
        found = _kaggle_scores(*inputs).table.set_index(["lab_id", "action"])["f1"].to_dict()
        assert found == pytest.approx(expected, abs=1e-9)


@given(st.lists(st.tuples(st.sampled_from("abc"), spans), max_size=5))
def test_mabe_refuses_exactly_the_frames_with_two_actions(bouts):
    row = {"lab_id": "A", "video_id": 1, "behaviors_labeled": [f"1,2,{a}" for a in "abc"]}
    inputs = table((1, 1, 2, "a", 0, 9)), table(*((1, 1, 2, a, *s) for a, s in bouts))
    done = {(action, frame) for action, span in bouts for frame in range(*span)}
    if len(done) > len({frame for _, frame in done}):
        with pytest.raises(DataError, match="two actions"):
            mabe_score(*inputs, pd.DataFrame([row]))
    else:
        said = {frame for action, frame in done if action == "a"}
        f1 = 2 * len(said & set(range(9))) / (9 + len(said))
        actions = {"a", *(action for action, _ in bouts)}
        assert mabe_score(*inputs, pd.DataFrame([row])) == pytest.approx(f1 / len(actions))


def test_mabe_names_bad_tables(videos):
    truth = videos.bouts()
    for message, inputs in {
        "no true bout": (table(), truth, videos),
        "no column lab_id": (truth, truth, videos.table.drop(columns="lab_id")),
        "its own id": (truth, truth, videos.table.assign(video_id=1)),
        "video 1: behaviors_labeled": (truth, truth, videos.table.assign(behaviors_labeled="x")),
    }.items():
        with pytest.raises(DataError, match=message):
            mabe_score(*inputs)


def drawn(ax, kind):
    """(action, start, stop) of the bars of one kind, in seconds."""
    actions = dict(zip(ax.get_yticks(), (t.get_text() for t in ax.get_yticklabels()), strict=True))
    boxes = [
        p.get_extents() for c in ax.collections if c.get_label() == kind for p in c.get_paths()
    ]
    return [(actions[round((box.y0 + box.y1) / 2, 3)], box.x0, box.x1) for box in boxes]


def test_ethogram_puts_bouts_on_their_rows_in_seconds(tmp_path):
    video = dataset(tmp_path, {1: table(attack(1, 10, 30))}, scored_frames=[[5, 80]])[0]
    predicted = table((1, 2, 1, "huddle", 40, 60), (1, 1, 1, "dig", 0, 10), attack(2, 0, 99))
    figure = Figure()
    ax = figure.subplots()
    assert plot_ethogram(video, predicted, ax=ax) is figure
    assert [t.get_text() for t in ax.get_yticklabels()] == ["attack", "huddle", "dig", "rear"]
    assert drawn(ax, "_labelled") == [("attack", 1, 3)]
    assert drawn(ax, "_predicted") == [("huddle", 4, 6), ("dig", 0, 1)]
    shaded = drawn(ax, "_unscored")
    assert shaded[:2] == [("attack", 0, 0.5), ("attack", 8, 10)]
    assert sorted(one[1:] for one in shaded if one[0] == "dig") == [(0, 0.5), (0.5, 8), (8, 10)]


@pytest.mark.parametrize("labels", [None, table()])
@pytest.mark.parametrize("name", [r"$\nonsense{$", "x" * 500])
def test_ethogram_draws_any_name_as_text(tmp_path, labels, name):
    facts = {"mouse1_name": name, "video_name": name, "behaviors_labeled": []}
    video = dataset(tmp_path, {1: labels}, **facts)[0]
    with warnings.catch_warnings(action="error"):
        for predicted in (None, table((1, 1, 2, name, 0, 9))):
            figure = plot_ethogram(video, predicted)
            figure.savefig(io.BytesIO(), dpi=30)
    assert figure.axes[0].get_yticklabels()[0].get_text().startswith(name[:12])


def test_scoring_and_drawing_need_neither_torch_nor_pyplot(videos):
    code = """if True:
        import sys
        from mouse_feats.review import ethogram
        from mouse_feats.scoring import kaggle, scores
        from mouse_feats.data import dataset, simulate
        ethogram.plot_ethogram(dataset.load_dataset(sys.argv[1])[0])
        assert not {"torch", "numba", "matplotlib.pyplot"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code, str(videos.root)], check=True)
