"""What an export claims was watched, and its times. The videos are made up."""

import json

import numpy as np
import pandas as pd
import pytest
from test_report import ATTACK, HUDDLE, dataset, moving, predicted, table

from mouse_feats.cli import main
from mouse_feats.core.errors import DataWarning
from mouse_feats.data.provenance import read_provenance, write_provenance
from mouse_feats.formats.exporter import export_bouts

COLUMN = "mouse1:mouse2:attack"


def tables(videos, bouts, out, **options):
    paths = export_bouts(videos, bouts, out, to="frames", **options)
    return {path.stem: pd.read_csv(path, index_col="frame") for path in paths}


def frames(cells):
    return cells.index[cells == 1].tolist()


def project(videos, bouts, out):
    return json.loads(export_bouts(videos, bouts, out)[0].read_text())


def test_an_action_that_the_model_failed_to_learn_is_not_written(tmp_path):
    videos = dataset(tmp_path, {}, behaviors_labeled=[ATTACK, HUDDLE])
    model = {"thresholds": {"attack": 0.5, "huddle": 0}, "unlearnt": {"huddle": "its F1 was 0"}}
    bouts = predicted(table((1, ATTACK, 0, 5), (1, HUDDLE, 0, 50)), videos, **model)
    with pytest.warns(DataWarning, match="failed to learn them: huddle"):
        assert "huddle" not in json.dumps(project(videos, bouts, tmp_path / "out"))


def test_an_action_that_was_looked_for_and_never_found_is_written_empty(tmp_path):
    videos = dataset(tmp_path, {}, behaviors_labeled=[ATTACK, HUDDLE])
    bouts = predicted(table((1, ATTACK, 0, 5)), videos, thresholds={"attack": 0.5, "huddle": 0.5})
    (own,) = tables(videos, bouts, tmp_path / "out").values()
    assert own.sum(skipna=False).to_dict() == {COLUMN: 5, "mouse1:mouse2:huddle": 0}


def test_time_before_the_partner_comes_is_unscored(tmp_path):
    xy = moving(0)
    xy[:40, 1] = np.nan
    videos = dataset(tmp_path, {"xy": xy})
    (own,) = tables(videos, predicted(table((1, ATTACK, 50, 52)), videos), tmp_path / "o").values()
    assert (own[COLUMN].first_valid_index(), frames(own[COLUMN])) == (40, [50, 51])


def test_predictions_never_take_the_place_of_labels(tmp_path):
    labels = {"labels": table((0, ATTACK, 10, 12))}
    videos = dataset(tmp_path / "data", labels, {**labels, "scored_frames": [[0, 50]]}, {})
    bouts = table(*((k, ATTACK, start, start + 3) for k in (1, 2, 3) for start in (20, 49)))
    said = [20, 21, 22, 49, 50, 51]
    with pytest.warns(DataWarning) as caught:
        found = tables(videos, predicted(bouts, videos), tmp_path / "out")
    assert "left out for videos that have labels: 1." in str(caught[0].message)
    assert "own labels in the time that was scored: 2." in str(caught[1].message)
    assert {k: frames(own[COLUMN]) for k, own in found.items()} == {
        "2": [10, 11, 50, 51],
        "3": said,
    }
    assert not found["2"].isna().any(axis=None)

    bouts.to_csv(file := tmp_path / "bouts.csv", index=False)
    write_provenance(read_provenance(bouts), file)
    flags = ["--to", "frames", "--include-labelled", "--out", str(tmp_path / "all")]
    assert main(["export", str(videos.root), str(file), *flags]) == 0
    assert [frames(pd.read_csv(p)[COLUMN]) for p in tmp_path.glob("all/*.csv")] == [said] * 3


def test_an_export_of_labelled_videos_alone_says_what_it_replaces(tmp_path):
    videos = dataset(tmp_path / "data", {"labels": table((0, ATTACK, 10, 12))})
    with pytest.warns(DataWarning, match="written with predictions in their place: 1"):
        found = tables(videos, predicted(table((1, ATTACK, 20, 22)), videos), tmp_path / "out")
    assert frames(found["1"][COLUMN]) == [20, 21]


def test_boris_events_are_at_the_films_times(tmp_path):
    times = np.r_[np.arange(50) / 10, 5 + np.arange(50) / 5]
    videos = dataset(tmp_path, {"times": times})
    (seen,) = project(videos, table((1, ATTACK, 40, 60)), tmp_path / "out")["observations"].values()
    assert [event[0] for event in seen["events"]] == [4, 7]
    assert list(seen["media_info"]["length"].values()) == [pytest.approx(15, abs=0.11)]
