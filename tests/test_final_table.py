"""Reports on labels from scattered clips, and the table that joins those to a model's bouts."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mouse_feats as mf
from mouse_feats.behavior.final_table import with_labels
from mouse_feats.data.bouts import BOUT_COLUMNS, Behavior, write_bouts
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.data.spans import merge_spans, runs
from mouse_feats.review.corrected import correct_totals
from mouse_feats.review.errors import confusion_table, disagreement_table, uncertain_table
from mouse_feats.review.measures import animal_table, pair_table
from mouse_feats.review.study import load_study

pytestmark = pytest.mark.filterwarnings("ignore::mouse_feats.core.errors.DataWarning")
CHASE, BITE, DIG = Behavior(1, 2, "chase"), Behavior(1, 2, "bite"), Behavior(1, 1, "dig")
QUIET, CHASING = {"progress": False}, {"labeled": ["chase"], "rates": {"chase": 10}}
SMALL = {"steps": 60, "lr": 0.02, "model": {"width": 16, "depth": 2, "members": 1}, **QUIET}
SMALL["features_config"] = {"frames_in_window": 46, "window_len_seconds": 3}


def table(*bouts, video=1):
    return pd.DataFrame([(video, *b.names, *span) for b, *span in bouts], columns=BOUT_COLUMNS)


def clips(*spans, video=1, **more):
    rows = pd.DataFrame(spans, columns=["start_frame", "stop_frame"])
    return rows.assign(video_id=video, **more)


def mask(spans, frames):
    return np.array([any(a <= k < b for a, b in spans) for k in range(frames)])


@pytest.fixture
def videos(tmp_path):
    "Chases are scored for all 100 s of video 1, and bites for 6 s. Video 2 has no label."
    tracks = mf.Tracks(np.zeros((1000, 3, 1, 2), np.float32), (1, 2, 3), ("nose",))
    row = {"lab_id": "A", "video_id": 1, "frames_per_second": 10, "kind": "wt"}
    scored = mf.Recording(row | {"behaviors_labeled": [CHASE]}, tracks, table((CHASE, 300, 400)))
    bare = mf.Recording(row | {"video_id": 2, "kind": "ko"}, tracks)
    videos = mf.write_dataset(tmp_path / "data", [scored, bare])
    watched = clips((100, 130), (500, 530), agent_id=1, target_id=2, reason="doubt")
    return mf.add_labels(videos, table((BITE, 110, 125)), watched, actions="bite")


def test_an_action_scored_in_clips_is_measured_in_those_and_marked(videos, tmp_path):
    report = mf.report(videos, videos.bouts(), tmp_path / "r.html", **QUIET)
    rows = report.tables["pairs"].set_index("action")
    columns = ["observed_s", "total_s", "percent_time", "bouts", "biased"]
    assert rows[columns].T.to_dict("list") == {
        "bite": [6, 1.5, 25, 1, True],
        "chase": [100, 10, 10, 1, False],
    }
    assert rows.loc["chase", "latency_s"] == 30
    assert rows.loc["bite", ["latency_s", "mean_length_s"]].isna().all()
    assert "clips alone (bite) are biased" in report.methods
    data = json.loads(re.search('id="data">(.*?)</script>', report.page.read_text())[1])
    bite, chase = data["videos"][0]["rows"][:2]
    assert np.cumsum(bite[2]["unscored"]).tolist() == [0, 10_000, 13_000, 50_000, 53_000, 100_000]
    assert "unscored" not in chase[2]
    mf.add_labels(videos, None, clips((100, 130), agent_id=1, target_id=3), actions="bite")
    with pytest.raises(mf.DataError, match="no fair sample"):
        mf.report(videos, videos.bouts(), tmp_path / "r.html", actions=["bite"], compare="kind")


def test_an_animal_s_total_needs_all_its_targets_scored(videos):
    assert "bite" not in {*animal_table(load_study(videos, videos.bouts()))["action"]}
    mf.add_labels(videos, None, clips((120, 200), agent_id=1, target_id=3), actions="bite")
    study = load_study(videos, videos.bouts(), actions=["bite"])
    assert animal_table(study)[["observed_s", "total_s"]].to_numpy().tolist() == [[1, 0.5]]
    assert pair_table(study)["observed_s"].tolist() == [6, 8]


def test_a_prediction_where_its_behaviour_is_unknown_is_no_error_but_one_to_label(videos):
    said = table((CHASE, 300, 400), (BITE, 110, 130), (BITE, 700, 720)).assign(confidence=0.5)
    study = load_study(videos[:1], said)
    wrong = disagreement_table(study)[["action", "start_frame", "stop_frame"]]
    assert wrong.to_numpy().tolist() == [["bite", 125, 130]]
    assert confusion_table(study)["seconds"].tolist() == [0.5, 1.5, 10]
    stretches = uncertain_table(study, seconds=60)[["actions", "start_frame", "stop_frame"]]
    assert stretches.to_numpy().tolist() == [["bite", 530, 1000]]


def test_the_ethogram_shades_what_each_behaviour_lacks(videos):
    (ax,) = mf.plot_ethogram(videos[0], empty_rows=False).axes
    (shaded,) = (one for one in ax.collections if one.get_label() == "_unscored")
    edges = [[*path.get_extents().intervalx] for path in shaded.get_paths()]
    assert edges == [[0, 10], [13, 50], [53, 100]]


def test_check_expects_videos_without_labels_among_clips(videos):
    assert "no annotation file" not in repr(mf.check_dataset(videos.root))
    mf.undo_labels(videos)
    assert "no annotation file" in repr(mf.check_dataset(videos.root))


SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=4).map(merge_spans)


@given(SPANS, SPANS, SPANS)
def test_each_frame_is_the_person_s_if_known_and_else_the_model_s(said, true, known):
    final = with_labels([(CHASE, *span, 0.7) for span in said], {CHASE: true}, {CHASE: known})
    said, true, known = (mask(spans, 30) for spans in (said, true, known))
    for source, expected in (("label", true & known), ("model", said & ~known)):
        assert [bout[1:3] for bout, own in final if own == source] == runs(expected)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("final")
    one = [simulate_recording(seed=k, video_id=k, seconds=30, **CHASING) for k in range(1, 4)]
    mf.write_dataset(root / "data", one)
    mf.train(root / "data", root / "run", **SMALL)
    return root


@pytest.fixture
def final(trained, tmp_path):
    "A new video, scored in a clip that cuts a predicted chase, for that and for digging."
    one = simulate_recording(seed=9, video_id=9, seconds=30, **CHASING)
    row = dict(one.row) | {"behaviors_labeled": [CHASE], "scored_frames": []}
    videos = mf.write_dataset(tmp_path / "new", [mf.Recording(row, one.tracks)])
    plain = mf.predict(trained / "run", videos, threshold=0.05, **QUIET)
    start, stop = max(plain[["start_frame", "stop_frame"]].to_numpy().tolist(), key=np.ptp)
    seen = table((CHASE, start, start + 2), (DIG, start, start + 1), video=9)
    mf.add_labels(videos, seen, clips((start, start + 2), video=9), actions="chase,dig")
    assert stop > start + 2
    mf.predict(trained / "run", videos, tmp_path / "f.csv", threshold=0.05, keep_labels=True)
    return videos, plain, tmp_path / "f.csv"


@pytest.mark.parametrize("side_file", [True, False])
def test_a_report_of_the_final_table_joins_bouts_and_scores_nothing(final, tmp_path, side_file):
    videos, plain, path = final
    bouts, fps = mf.read_bouts(path), videos[0].fps
    assert bouts["source"].value_counts().to_dict() == {"model": len(plain), "label": 2}
    assert bouts["confidence"].isna().tolist() == (bouts["source"] == "label").tolist()
    write_bouts(bouts, path := path if side_file else tmp_path / "copy.csv")
    if side_file:  # labels that are added later are not in the table
        mf.add_labels(videos, None, clips((0, 50), video=9), actions="dig")
    report = mf.report(videos, path, tmp_path / "r.html", **QUIET)
    rows = report.tables["animals"].query("animal == 'mouse1'").set_index("action")
    frames = (plain["stop_frame"] - plain["start_frame"]).sum()
    measured = rows[["observed_s", "total_s", "bouts"]].to_numpy(float)
    np.testing.assert_allclose(measured, [[30, frames / fps, len(plain)], [2 / fps, 1 / fps, 1]])
    share = 6 / (30 * fps + 4)  # two frames of the chase, and of each mouse's digging
    assert f"predictions in {share:.1%} of the time" in report.methods
    assert "scores" not in report.tables
    with pytest.raises(mf.DataError, match="--keep-labels"):
        mf.score(videos, path)
    (ax,) = mf.plot_ethogram(videos[0], path).axes
    drawn = [len(one.get_paths()) for one in ax.collections if one.get_label() == "_predicted"]
    assert drawn == [len(plain)]


def test_an_audit_corrects_the_final_table_as_it_does_plain_predictions(final, trained):
    videos, plain, path = final
    audit = mf.suggest_clips(videos, minutes=0.25, audit=True, **QUIET)
    mf.add_labels(videos, table((CHASE, 100, 700), video=9), audit)
    mf.predict(trained / "run", videos, path, threshold=0.05, keep_labels=True)
    one, other = (correct_totals(load_study(videos, bouts)).tables for bouts in (plain, path))
    assert one["corrected_totals"]["predicted_s"][0] != one["corrected_totals"]["corrected_s"][0]
    for name in ("corrected_totals", "audit_scores"):
        pd.testing.assert_frame_equal(one[name], other[name])


def test_keeping_labels_from_the_shell(final, trained, cli):
    videos, _, _ = final
    shutil.copytree(trained / "run", "run")
    cli("predict run new --split train --keep-labels --kaggle --out k.csv", "predictions only")
    cli("predict run new --split train --keep-labels --out k.csv")
    cli("score new k.csv --split train --kaggle", "without --keep-labels")
    assert "label" in {*pd.read_csv("k.csv")["source"]}
    with pytest.warns(mf.DataWarning, match="no labels to keep"):
        loose = mf.predict("run", videos[0].tracks(), fps=videos[0].fps, keep_labels=True, **QUIET)
    assert {*loose["source"]} <= {"model"}
