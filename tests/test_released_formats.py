"""What earlier releases wrote must open, whole, and mean the same. All of it is simulated."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from released.samples import FEATURES, FOLLOW, QUIET, followed, lookup

import mouse_feats as mf
from mouse_feats.data.bouts import Behavior
from mouse_feats.demo import _claim_folder

RELEASES = sorted(path for path in (Path(__file__).parent / "released").glob("[0-9]*"))


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def test_there_is_an_example_of_every_format():
    def kinds(pattern, paths):
        return {kind for path in paths for kind in re.findall(pattern, path.read_bytes())}

    sources = [*Path(mf.__file__).parent.rglob("*.py")]
    written = kinds(rb'(?:_FORMAT|_KIND, _VERSION|_STAMP, _VERSION) = "(\w+)"', sources)
    written |= kinds(rb'(?:read|write)_json\(.*, "(\w+)", \w+\)', sources)
    written |= kinds(rb'write_run\(\w+, "(\w+)"', sources)
    written |= kinds(rb'"format": "mouse_feats\.(\w+)"', sources)
    written -= {b"audit", b"store_cache"}  # one is only printed, and a cache builds itself again
    any_kind = b"|".join(sorted(written, key=len, reverse=True))
    stored = kinds(rb"mouse_feats\.(%s)" % any_kind, filter(Path.is_file, RELEASES[-1].rglob("*")))
    assert len(written) >= 13
    assert written <= stored


def test_dataset():
    videos = mf.load_dataset("data", "train")
    assert [(v.video_id, v.fps, v.n_frames) for v in videos] == [(k, 5, 100) for k in (1, 2, 3)]
    rows, tracks = pd.read_parquet(videos[0].tracking_path).dropna(), videos[0].tracks()
    parts = [tracks.bodyparts.index(part) for part in rows["bodypart"]]
    assert_array_equal(
        tracks.xy[rows["video_frame"], rows["mouse_id"] - 1, parts], rows[["x", "y"]]
    )
    assert len(videos.bouts()) == sum(len(pd.read_parquet(v.annotation_path)) for v in videos) > 0


@pytest.mark.parametrize("release", RELEASES[1:], indirect=True)  # the first had none
def test_added_labels_open_and_are_undone():
    assert json.loads(Path("labelled/dataset.json").read_text())["format_version"] == 2
    videos, dig = mf.load_dataset("labelled"), Behavior(1, 1, "dig")
    assert videos[0].by_behavior(videos.bouts())[dig] == [(2, 6)]
    assert (videos[0].suggested[dig], videos[0].audited(dig)) == (((0, 10),), ((20, 30),))
    assert mf.label_history(videos)["audit"].tolist() == [False, True]
    for known in [((0, 10), (20, 30)), ((0, 10),)]:
        assert videos[0].scored_for(dig) == known
        mf.undo_labels(videos)
    assert (videos[0].scored_for(dig), videos[0].scored) == ((), ((0, 40),))
    assert "dig" not in {*videos.bouts()["action"]}


def frames_of(bouts):
    rows = mf.read_bouts(bouts).itertuples()
    return {(b.agent_id, b.action, t) for b in rows for t in range(b.start_frame, b.stop_frame)}


@pytest.mark.parametrize(("run", "bouts"), [("run", "bouts"), ("folded_run", "folded_bouts")])
def test_a_run_predicts_what_it_did(run, bouts):
    then, now = frames_of(f"{bouts}.csv"), frames_of(mf.predict(run, "data", **QUIET))
    assert 0 < len(then) < 150
    assert len(then ^ now) <= 2  # another processor may round a frame across the threshold


@pytest.mark.parametrize("release", RELEASES[1:], indirect=True)  # the first had none
def test_probabilities_give_the_bouts_that_they_did():
    assert frames_of(mf.to_bouts("probabilities", "folded_run")) == frames_of("folded_bouts.csv")


def test_a_pretrained_run_starts_another():
    config = mf.load_run("pretrained_run").config.model_dump(include={"model", "features_config"})
    assert mf.train("data", "new", config, init="pretrained_run", steps=1, **QUIET).thresholds


def test_a_run_resumes_from_its_checkpoint():
    config, weights = mf.load_run("run").config, torch.load("run/weights.pt", weights_only=True)
    for name in ("run.json", "weights.pt"):
        Path("run", name).unlink()
    mf.train("data", "run", config, resume=True, **QUIET)
    resumed = torch.load("run/weights.pt", weights_only=True)
    torch.testing.assert_close(resumed, weights, atol=1e-4, rtol=1e-4)


def test_checkpoint():
    layer = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5, momentum=0.9)
    assert mf.load_model(".", layer, optimizer) == 7
    assert (layer.weight.item(), optimizer.state[layer.weight]["momentum_buffer"].item()) == (
        2.5,
        1,
    )


def test_an_earlier_track_cache_is_used_or_built_again():
    batch = {"video_id": [4], "agent": [1], "target": [2], "frame": [50]}
    cached, built = (lookup(c).preprocess_batch(batch, False) for c in ("tracks.cache", None))
    torch.testing.assert_close(cached, built, equal_nan=True)


def test_tables_keep_their_columns():
    def columns():
        return {path: {*pd.read_csv(path, nrows=0)} for path in Path().rglob("*.csv")}

    then = columns()
    mf.predict("run", "data", "bouts.csv", **QUIET)
    mf.report("data", "bouts.csv", "report.html", progress=False)
    mf.search_similar("index.h5", 4, 2, 4, "hits.csv", top=3)
    mf.seek_animal("seeker_run", "scene.mp4", "followed", overwrite=True, **FOLLOW, **QUIET)
    mf.cut_clips("scene.mp4", "bout.csv", "cut", overwrite=True, progress=False)
    now = columns()
    assert all(then[path] <= now[path] for path in then)


def test_results_keep_their_members_and_keys():
    videos, scores = mf.load_dataset("data"), mf.score("data", "bouts.csv")
    audit = mf.check_dataset("data")
    promised = [
        (videos, "root split table"),
        (videos[0], "video_id lab_id fps n_frames row bodyparts video_path fact tracks bouts"),
        (videos[0].tracks(), "xy mice bodyparts confidence"),
        (mf.load_run("run"), "config thresholds scores"),
        (scores, "table counts means mean_f1 mean_f1_interval to_dict"),
        (audit, "findings errors warnings swaps to_dict"),
        (mf.report("data", "bouts.csv", "new.html", progress=False), "page folder tables methods"),
        (mf.init_distributed_mode(device="cpu"), "rank world_size local_rank device launcher"),
    ]
    assert not [
        name for thing, names in promised for name in names.split() if name not in dir(thing)
    ]
    assert {"mean_f1", "mean_f1_interval", "means", "videos", "scores"} <= {*scores.to_dict()}


def test_a_report_reads_the_side_file_and_replaces_its_own():
    methods = json.loads(Path("bouts.run.json").read_text())["origin"]["methods"]
    mf.report("data", "bouts.csv", "report.html", progress=False)
    assert methods[:40] in Path("report.html").read_text(encoding="utf-8")


def test_an_index_finds_what_it_did_and_its_run_makes_the_same():
    mf.index_similar("similarity_run", "data", "again.h5", **QUIET)
    for index in ("index.h5", "again.h5"):
        hits = mf.search_similar(index, 4, 2, 4, top=3)
        assert_allclose(hits["confidence"], pd.read_csv("hits.csv")["confidence"], atol=2e-3)


def test_a_seeker_says_what_it_did_and_replaces_its_results():
    with np.load("seeker_said.npz") as said:
        assert_allclose(followed(said["video"]), said["flags"], atol=1e-3)
    assert set(mf.read_bouts("followed/hidden.csv")["action"]) <= {
        "absent",
        "contained",
        "occluded",
    }
    mf.seek_animal("seeker_run", "scene.mp4", "followed", overwrite=True, **FOLLOW, **QUIET)


def test_a_folder_of_clips_is_known_as_ours():
    (old,) = Path("cut").glob("*.mp4")
    Path("bout.csv").write_text(Path("bout.csv").read_text().replace("rear", "dig"))
    mf.cut_clips("scene.mp4", "bout.csv", "cut", overwrite=True, progress=False)
    assert not old.exists()


def test_a_demo_folder_is_known_as_ours():
    Path("demo/run").mkdir()
    _claim_folder(Path("demo"))
    assert Path("demo/run").exists()


def test_features_and_shards():
    assert_array_equal(mf.load_features("features.h5", "cage"), FEATURES)
    (batch,) = mf.shard_loader("shards", 4, shuffle=False, device="cpu")
    assert_array_equal(batch["x"], FEATURES)


def test_normalized_shards():
    (batch,) = mf.shard_loader(RELEASES[1] / "normalized_shards", 1, device="cpu")
    assert batch["keypoints"].tolist() == [[[0.25, 0.5, 1]]]
