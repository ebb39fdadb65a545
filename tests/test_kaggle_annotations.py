"""The competition's metric on its real annotations, and on predictions with other ids."""

import json
import re
import warnings

import pandas as pd
import pytest

import mouse_feats as mf
from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.data.bouts import BOUT_COLUMNS
from mouse_feats.data.provenance import Provenance, Searched, attach_provenance
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.data.writer import write_dataset
from mouse_feats.scoring.kaggle import score_kaggle


def said_by(call):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = call()
    return result, "\n".join(str(warning.message) for warning in caught)


def test_the_real_annotations_score_1_against_themselves(shared):
    path, table = shared / "data/mabe/train_bouts.parquet", shared / "data/mabe/train.csv"
    assert len(mf.read_bouts(path)) == 83_620
    score, said = said_by(lambda: mf.mabe_score(path, path, table))
    assert score == 1
    assert "that the table lacks are left out: 29, in videos 1733903958." in said
    assert "of no length add no frame: 59," in said
    assert re.search(r"count in full: \d+, in videos (\d+,? ){8}and 238 more", said)  # 246 videos
    assert "list in quotes" in said


def test_the_real_annotations_as_a_dataset(shared, tmp_path):
    table = pd.read_csv(shared / "data/mabe/train.csv").groupby("lab_id").head(3)
    table.to_csv(tmp_path / "train.csv", index=False)
    bouts = pd.read_parquet(shared / "data/mabe/train_bouts.parquet")
    bouts = bouts[bouts["video_id"].isin(table["video_id"])]
    for (lab, video_id), rows in bouts.groupby(["lab_id", "video_id"]):
        (folder := tmp_path / "train_annotation" / lab).mkdir(parents=True, exist_ok=True)
        rows[BOUT_COLUMNS[1:]].to_parquet(folder / f"{video_id}.parquet", index=False)
    scores, _ = said_by(lambda: score_kaggle(tmp_path, bouts, split="train"))
    assert scores.mean_f1 == 1
    assert set(scores.table["lab_id"]) == set(bouts["lab_id"])


def rows(*bouts):
    return pd.DataFrame([(1, "mouse1", "mouse2", *bout) for bout in bouts], columns=BOUT_COLUMNS)


def listing(*entries, **facts):
    row = {"lab_id": "A", "video_id": 1, "behaviors_labeled": json.dumps(entries)}
    return pd.DataFrame([row | facts])


@pytest.mark.parametrize("entry", ["'mouse1','mouse2','sniff'", "mouse1','mouse2','sniff'"])
def test_an_entry_in_quotes_matches_no_prediction(entry):
    truth, predicted = rows(("attack", 0, 9)), rows(("attack", 0, 9), ("sniff", 20, 30))
    with pytest.warns(DataWarning, match="videos 1 list in quotes"):
        assert mf.mabe_score(truth, predicted, listing("mouse1,mouse2,attack", entry)) == 1
    twice = listing("mouse1,mouse2,attack", entry, "mouse1,mouse2,sniff")
    assert said_by(lambda: mf.mabe_score(truth, predicted, twice)) == (0.5, "")


def test_each_oddity_of_the_truth_is_reported():
    truth = rows(("attack", 0, 150), ("attack", 160, 160), ("dig", 5, 9))
    table = listing("mouse1,mouse2,attack", frames_per_second=10, video_duration_sec=15.5)
    score, said = said_by(lambda: mf.mabe_score(truth, truth, table))
    assert score == 0.5  # attack is found, and dig is missed
    for oddity in ("add no frame", "are missed", "count in full"):
        assert f"{oddity}: 1, in videos 1." in said


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    options = {"seconds": 30, "labeled": ["sniff"]}
    recordings = [simulate_recording(seed=k, video_id=k, **options) for k in (1, 2)]
    return write_dataset(tmp_path_factory.mktemp("videos"), recordings, "test")


def predicted_alone(video):
    "The labels of `video`, as if found in its pose file, which `predict` numbers 1."
    bouts = video.bouts().assign(video_id=1, trained_on=False)
    searched = Searched.of(video).model_copy(update={"video_id": 1})
    attach_provenance(bouts, Provenance(methods="", thresholds={}, videos=[searched]))
    return bouts


def test_bouts_reach_their_own_video_and_the_rest_are_missed(videos):
    bouts = predicted_alone(videos[1])
    with pytest.warns(DataWarning, match="Missed, by the competition's rules: videos 1,"):
        found = score_kaggle(videos, bouts).mean_f1
    assert 0 < found == score_kaggle(videos, videos[1].bouts()).mean_f1 < 1
    assert mf.mabe_score(videos[1].bouts(), bouts, videos[1:]) == 1
    with pytest.raises(DataError, match="lacks"):
        score_kaggle(videos[:1], bouts)
