"""Audits, from the draw to the report, against totals that are known frame by frame."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mouse_feats as mf
from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.data.bouts import BOUT_COLUMNS, Behavior
from mouse_feats.data.spans import runs
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording, write_dataset
from mouse_feats.labeling.audit import all_clips, clip_chances, draw_rows
from mouse_feats.review.corrected import audit_cautions, correct_totals
from mouse_feats.review.study import load_study
from mouse_feats.scoring.totals import estimate_total

pytestmark = pytest.mark.filterwarnings("ignore::mouse_feats.core.errors.DataWarning")

FRAMES, IDS = 910, (1, 2, 3)
BEHAVIORS = [Behavior(1, 2, "sniff"), Behavior(2, 1, "sniff"), Behavior(2, 2, "rear")]
_random = np.random.default_rng(0)
TRUE = {(k, b): np.repeat(_random.random(91) < 0.3, 10) for k in IDS for b in BEHAVIORS}
SAID = {key: own ^ np.repeat(_random.random(91) < 0.2, 10) for key, own in TRUE.items()}


def bouts(flags):
    rows = [(k, *b.names, *span) for (k, b), own in flags.items() for span in runs(own)]
    return pd.DataFrame(rows, columns=BOUT_COLUMNS)


PREDICTED = bouts(SAID).assign(trained_on=False)


@pytest.fixture
def videos(tmp_path):
    tracks = Tracks(_random.random((FRAMES, 2, 1, 2), np.float32) * 99, (1, 2), ("nose",))
    row = {"lab_id": "A", "frames_per_second": 10, "behaviors_labeled": [*map(str, BEHAVIORS)]}
    rows = [row | {"video_id": k, "genotype": "KO" if k == 3 else "WT"} for k in IDS]
    return write_dataset(tmp_path / "data", [Recording(row, tracks, None) for row in rows], "train")


def label(videos, clips, **options):
    mf.add_labels(videos, bouts(TRUE), clips, **options)
    return clips


def stretch(video_id, start, stop, **more):
    return pd.DataFrame([{"video_id": video_id, "start_frame": start, "stop_frame": stop, **more}])


def draw(videos, minutes=0.4, **options):
    return mf.suggest_clips(videos, minutes=minutes, audit=True, **options)


def totals(videos, column=None, predicted=PREDICTED):
    found = correct_totals(load_study(videos, predicted), column)
    return found.tables.get("corrected_totals"), " ".join(audit_cautions(found))


def seconds(flags, action, clips):
    "In each of `clips`."
    rows = clips[["video_id", "start_frame", "stop_frame"]].to_numpy()
    own = [b for b in BEHAVIORS if b.action == action]
    return np.array([sum(flags[k, b][i:j].sum() for b in own) / 10 for k, i, j in rows])


def on_paper(action, known, clips, done=1.0, ids=IDS):
    "The model's total, plus its error in what was `known`, plus its weighted error in `clips`."
    whole = pd.concat([stretch(k, 0, FRAMES) for k in ids])
    errors = [seconds(TRUE, action, c) - seconds(SAID, action, c) for c in (known, clips)]
    weighted = errors[1] / clips["probability"].to_numpy() / done
    return seconds(SAID, action, whole).sum() + errors[0].sum() + weighted.sum()


NOTHING = stretch(1, 0, 0)


def test_earlier_labels_count_exactly_and_later_ones_not_twice(videos):
    known = label(videos, stretch(1, 100, 400))
    clips = draw(videos)
    assert not ((clips.video_id == 1) & (clips.stop_frame > 100) & (clips.start_frame < 400)).any()
    label(videos, stretch(2, 0, 500, reason="unsure"))
    label(videos, clips)
    label(videos, stretch(3, 0, 500))
    table, said = totals(videos)
    assert table["corrected_s"].tolist() == pytest.approx(
        [on_paper(action, known, clips) for action in ("rear", "sniff")]
    )
    assert table["corrected_s_low"].isna().all()
    assert "Audit more" in said


def test_the_beginning_of_a_list_is_an_audit_and_one_video_of_it_is_not(videos):
    clips = draw(videos, 0.8)
    label(videos, clips[:8])
    expected = on_paper("rear", NOTHING, clips[:8], done=8 / len(clips))
    assert totals(videos)[0]["corrected_s"][0] == pytest.approx(expected)
    mf.undo_labels(videos)
    label(videos, clips[clips["video_id"] != clips["video_id"][0]])
    assert "gaps in its list" in totals(videos)[1]


def test_a_second_audit_adds_to_the_first(videos):
    first, second = label(videos, draw(videos, 0.15)), label(videos, draw(videos, 0.3))
    each = on_paper("rear", NOTHING, first), on_paper("rear", first, second)
    table, _ = totals(videos)
    assert table["corrected_s"][0] == pytest.approx(np.average(each, weights=[3, 6]))
    assert table["clips"][0] == 9


def test_videos_outside_the_draw_are_left_out(videos):
    clips = label(videos, draw(videos.subset([1, 3])))
    table, said = totals(videos)
    assert table["corrected_s"][0] == pytest.approx(on_paper("rear", NOTHING, clips, ids=(1, 3)))
    assert "in videos 2." in said


def test_an_audit_for_one_action_does_not_speak_for_time_it_never_drew_from(videos):
    label(videos, stretch(1, 0, 600), actions="rear")
    label(videos, draw(videos, actions="rear"))
    assert totals(videos)[0]["videos"].tolist() == [3, 2]


def test_an_audit_of_everything_gives_the_truth(videos):
    label(videos, draw(videos, 10))
    table, _ = totals(videos, "genotype")
    assert table["group"][0] == "KO"
    truth = seconds(TRUE, "rear", stretch(3, 0, FRAMES))[0]
    assert table.loc[0, ["corrected_s_low", "corrected_s_high"]].tolist() == pytest.approx(
        [truth] * 2
    )


def test_a_list_of_ones_own_must_add_up(videos):
    clips = all_clips(videos, (), 3).sample(8, random_state=0).assign(probability=8 / 93)
    label(videos, clips)
    assert totals(videos)[0]["corrected_s"][0] == pytest.approx(on_paper("rear", NOTHING, clips))
    mf.undo_labels(videos)
    label(videos, clips.assign(probability=1 / 93))
    table, said = totals(videos)
    assert table is None
    assert "stand for" in said


def test_an_audit_whose_history_is_lost_corrects_nothing(videos):
    label(videos, draw(videos))
    (videos.root / "train_history" / "1.json").unlink()
    table, said = totals(videos)
    assert table is None
    assert "can no longer be told" in said


def test_f1_is_weighted_and_apart(videos):
    clips = draw(videos, 1).assign(probability=np.linspace(0.1, 0.9, 20))
    label(videos, clips)
    both = {key: TRUE[key] & SAID[key] for key in TRUE}
    tp, true, said = (
        seconds(f, "rear", clips) @ (1 / clips.probability) for f in (both, TRUE, SAID)
    )
    alone = mf.score(videos, PREDICTED)
    assert alone.table["f1"][0] == pytest.approx(2 * tp / (true + said))
    assert "weighted" in repr(alone)

    picked = label(videos, mf.suggest_clips(videos, minutes=0.5, progress=False))
    with pytest.warns(DataWarning, match="Biased"):
        scores = mf.score(videos, PREDICTED)
    assert scores.table["true_frames"][0] == pytest.approx(10 * seconds(TRUE, "rear", picked).sum())
    plain = json.loads(json.dumps(scores.to_dict()))
    assert plain["biased"]
    assert not plain["audit"]["biased"]
    assert plain["audit"]["mean_f1"] == alone.mean_f1
    assert "biased" in repr(scores)


def test_kept_labels_with_no_side_file_are_neither_scored_nor_corrected(videos):
    label(videos, draw(videos))
    kept = PREDICTED.assign(source=np.where(PREDICTED.index % 2, "label", "model"))
    with pytest.raises(DataError, match="keep-labels"):
        mf.score(videos, kept)
    table, said = totals(videos, predicted=kept)
    assert table is None
    assert "no .run.json file" in said


def test_the_report_has_the_totals_of_each_group(videos, tmp_path):
    draw(videos, 3, out=tmp_path / "clips.csv")
    label(videos, tmp_path / "clips.csv")
    made = mf.report(videos, PREDICTED, tmp_path / "r.html", compare="genotype", progress=False)
    table = pd.read_csv(made.folder / "corrected_totals.csv").set_index(["action", "group"])
    truth = seconds(TRUE, "sniff", pd.concat([stretch(k, 0, FRAMES) for k in (1, 2)])).sum()
    assert (
        table["corrected_s_low"]["sniff", "WT"] < truth < table["corrected_s_high"]["sniff", "WT"]
    )
    assert "not for the variation between animals" in made.page.read_text(encoding="utf-8")
    assert "prediction-powered" in made.methods


def test_the_estimate_is_the_regression_estimator():
    said = (random := np.random.default_rng(1)).exponential(size=80)
    true, chance = 0.6 * said + random.exponential(size=80), np.full(80, 0.1)
    slope, intercept = np.polyfit(said, true, 1)
    total = estimate_total(true, said, 1 / chance, chance, 777)
    assert total.estimate == pytest.approx(800 * intercept + 777 * slope)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=30), st.integers(1, 35))
def test_every_clip_has_a_chance_and_none_is_drawn_twice(doubts, count):
    chances = clip_chances(np.array(doubts)[:, None], count)
    assert ((chances > 0) & (chances <= 1)).all()
    rows = draw_rows(chances, np.arange(len(doubts)) // 4, np.random.default_rng(0))
    assert len({*rows}) == len(rows) == min(count, len(doubts))
    assert {*np.flatnonzero(chances == 1)} <= {*rows}


def test_an_audit_outlasts_new_videos_and_a_trial_that_is_given_later(videos):
    clips = label(videos, draw(videos))
    new = Recording({"lab_id": "A", "video_id": 0, "frames_per_second": 10}, videos[0].tracks())
    write_dataset(videos.root, [new], "train")
    table = pd.read_csv(videos.table_path).assign(trial_stop_s=FRAMES / 10)
    table.to_csv(videos.table_path, index=False)
    now = mf.load_dataset(videos.root, "train")
    assert len(now) == 4
    assert totals(now)[0]["corrected_s"][0] == pytest.approx(on_paper("rear", NOTHING, clips))
