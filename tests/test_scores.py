import io
import json
import subprocess
import sys
import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from mouse_feats.behavior.ethogram import plot_ethogram
from mouse_feats.behavior.kaggle import kaggle_scores, mabe_score
from mouse_feats.behavior.scores import Scores, score
from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.data.bouts import BOUT_COLUMNS, write_bouts
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording, write_dataset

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
    assert "Mean F1 0.571 on 3 videos, 95% interval 0.000 to 1.000\nNote: Left out" in str(scores)
    assert Scores(scores.counts[scores.counts["video_id"] == 1]).mean_f1 == 1


def test_labs_are_scored_apart(tmp_path):
    dataset(tmp_path, {1: table(attack(1, 0, 90))})
    both = dataset(tmp_path, {2: table(attack(2, 0, 10))}, lab_id="B")
    scores = score(both, table(attack(1, 0, 90)), actions=["attack"])
    assert scores.table[["lab_id", "f1"]].to_numpy().tolist() == [["A", 1], ["B", 0]]
    assert scores.mean_f1 == 0.5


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
    with pytest.raises(DataError, match=r"test\.csv lacks: 9"):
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
        found = kaggle_scores(*inputs).table.set_index(["lab_id", "action"])["f1"].to_dict()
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
        "videos 2, which": (truth, truth, videos.subset([1])),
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
    assert ("dig", 0, 10) in shaded


@pytest.mark.parametrize("labels", [None, table()])
@pytest.mark.parametrize("name", [r"$\nonsense{$", "x" * 500])
def test_ethogram_draws_any_name_as_text(tmp_path, labels, name):
    facts = {"mouse1_name": name, "video_name": name, "behaviors_labeled": []}
    video = dataset(tmp_path, {1: labels}, **facts)[0]
    with warnings.catch_warnings(action="error"):
        for predicted in (None, table((1, 1, 2, name, 0, 9))):
            figure = plot_ethogram(video, predicted)
            figure.savefig(io.BytesIO(), dpi=30)
    assert figure.axes[0].get_yticklabels()[0].get_text().startswith(name[:20])


def test_scoring_and_drawing_need_neither_torch_nor_pyplot(videos):
    code = """if True:
        import sys
        from mouse_feats.behavior import ethogram, kaggle, scores
        from mouse_feats.data import dataset, simulate
        ethogram.plot_ethogram(dataset.load_dataset(sys.argv[1])[0])
        assert not {"torch", "numba", "matplotlib.pyplot"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code, str(videos.root)], check=True)
