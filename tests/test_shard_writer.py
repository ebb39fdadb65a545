"""Shards read back with plain webdataset, are replaced whole, and match their dataset."""

import io
import itertools
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import webdataset as wds
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mouse_feats.batching.shard_writer import read_index, write_shards
from mouse_feats.batching.shards import shard_loader
from mouse_feats.cli import main
from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.data.dataset import Dataset
from mouse_feats.data.tracks import Tracks, write_tracks
from mouse_feats.formats.shards import ShardLayout, shard_dataset
from mouse_feats.video.encode import write_video


def numbered(count, tag=0):
    return ({"json": [tag, k]} for k in range(count))


def contents(folder):
    return {p.name: p.read_bytes() for p in folder.iterdir() if p.name != ".lock"}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_plain_webdataset_and_our_loader_read_every_kind(tmp_path):
    rng = np.random.default_rng(0)
    image, mask = rng.integers(0, 256, (4, 8, 3), np.uint8), rng.random((4, 8)) > 0.5
    vertices, key = rng.integers(0, 65_536, (4, 8)), "käfig/" + "k" * 150
    sample = {"__key__": key, "png": image, "mask.png": mask, "vertices.png": vertices}
    sample |= {"keypoints.json": np.array([[2, 2, 1]]), "depth.npy": torch.arange(3), "txt": b"hi"}
    (shard,) = write_shards([sample], tmp_path)

    (raw,) = wds.WebDataset(str(shard), shardshuffle=False)
    assert (raw["__key__"], raw["txt"], raw["keypoints.json"]) == (key, b"hi", b"[[2,2,1]]")
    assert np.load(io.BytesIO(raw["depth.npy"])).tolist() == [0, 1, 2]
    (batch,) = shard_loader(tmp_path, 1, device="cpu")
    for name in ("png", "mask.png", "vertices.png"):
        np.testing.assert_array_equal(Image.open(io.BytesIO(raw[name])), sample[name])
    np.testing.assert_array_equal(batch["mask"][0], mask)
    np.testing.assert_array_equal(batch["vertices"][0], vertices)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 3000), min_size=1, max_size=9), st.integers(1, 5), st.integers(1, 9))
def test_limits_hold_and_the_index_counts(sizes, most, kilobytes):
    with tempfile.TemporaryDirectory() as out:
        samples = ({"bin": bytes(size)} for size in sizes)
        shards = write_shards(samples, out, max_samples=most, max_bytes=1000 * kilobytes)
        found = {}
        for shard in shards:
            with tarfile.open(shard) as tar:
                found[shard.name] = [member.size for member in tar]
                assert len(found[shard.name]) == 1 or tar.offset <= 1000 * kilobytes
        assert read_index(out) == {name: len(own) for name, own in found.items()}
    assert max(map(len, found.values())) <= most
    assert list(itertools.chain(*found.values())) == sizes


@pytest.mark.parametrize(
    "bad",
    [
        *({"__key__": key, "json": 1} for key in ("a.b", "../a", "/a", "", "__a__", "000000000")),
        {"__key__": "a"},
        {"JSON": b"1"},
        {"pkl": object()},
        {"json": object()},
        {"x.npy": np.array([{}])},
        {"jpg": np.zeros((3, 8, 8), np.uint8)},
        {"mask.jpg": np.zeros((8, 8), bool)},
        {"vertices.png": np.full((8, 8), -1)},
        {"keypoints.npy": np.zeros((4, 2))},
        [1],
    ],
)
def test_a_bad_sample_is_named_and_loses_nothing(tmp_path, bad):
    write_shards(numbered(2), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(DataError, match="Sample 3"):
        write_shards([*numbered(3), bad], tmp_path, max_samples=1, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("old", "new"), [(3, 2), (1, 2), (0, 2)])
def test_a_write_killed_at_any_rename_is_old_new_or_refused(tmp_path, monkeypatch, old, new):
    (out := tmp_path / "out").mkdir()
    (out / "notes.txt").write_text("mine")
    if old:
        write_shards(numbered(old), out, max_samples=1)
    before, moments, replace = contents(out), [], Path.replace

    def photographed(source, target):  # the folder as a kill at this moment would leave it
        moments.append(shutil.copytree(out, tmp_path / str(len(moments))))
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", photographed)
        write_shards(numbered(new, tag=1), out, max_samples=1, overwrite=True)
    assert len(contents(out)) == new + 2
    assert len(moments) > 2 * new
    for moment in moments:
        visible = {p.name: p.read_bytes() for p in moment.glob("[!.]*")}
        if visible != before:
            with pytest.raises(DataError, match="has not finished"):
                read_index(moment)
        with pytest.raises(DataError, match="no samples"):
            write_shards([], moment, overwrite=True)
        assert contents(moment) == before


def test_a_write_that_fails_at_any_rename_restores_the_earlier_shards(tmp_path, monkeypatch):
    write_shards(numbered(2), tmp_path, max_samples=1)
    before, replace = contents(tmp_path), Path.replace
    for failing in range(9):  # two shards drafted, the mark, three files out and three in

        def flaky(source, target, calls=itertools.count(-failing)):  # noqa: B008
            if next(calls) == 0:
                raise OSError("in use")
            return replace(source, target)

        monkeypatch.setattr(Path, "replace", flaky)
        with pytest.raises(DataError, match="in use"):
            write_shards(numbered(2, tag=1), tmp_path, max_samples=1, overwrite=True)
        assert contents(tmp_path) == before


def test_shards_that_release_0_1_left_half_replaced(tmp_path):
    shards = write_shards(numbered(2), tmp_path, max_samples=1)
    before = contents(tmp_path)
    for name in (".earlier-some", ".partial"):
        (tmp_path / name).mkdir()
    shards[0].replace(tmp_path / ".earlier-some" / shards[0].name)
    with pytest.raises(DataError, match="has not finished"):
        read_index(tmp_path)
    write_shards(numbered(2), tmp_path, max_samples=1, overwrite=True)
    assert contents(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == []


def test_indexes_that_are_absent_foreign_newer_or_damaged(tmp_path):
    assert read_index(tmp_path) is None
    (path := tmp_path / "index.json").write_text('{"shards": []}')
    assert read_index(tmp_path) is None
    ours = '{"format": "mouse_feats.shards", "format_version": '
    for rest, message in (("3}", "Upgrade"), ("1}", "damaged"), ("", "damaged")):
        path.write_text(ours + rest)
        with pytest.raises(DataError, match=message):
            read_index(tmp_path)


@pytest.fixture
def filmed(tmp_path):
    "Two unlike videos of a white square, centred on mouse 1's nose, and a third with no film."
    rows = [
        {"behaviors_labeled": '["mouse1,mouse2,attack", "mouse2,mouse1,huddle"]'},
        {"behaviors_labeled": '["mouse1,self,rear"]', "video_path": "2.mp4"},
        {},
    ]
    rows[0] |= {"undirected_actions": '["huddle"]', "scored_frames": "[[0, 5]]"}
    rows[0] |= {"video_path": "1.mp4"}
    table = pd.DataFrame(rows).assign(lab_id="a", video_id=[1, 2, 3], frames_per_second=10)
    table.to_csv(tmp_path / "train.csv", index=False)
    videos = Dataset(table, tmp_path, "train")
    setups = ((64, 128), (1, 2), ("nose", "tail")), ((96, 48), (1,), ("neck", "nose"))
    for video, (size, mice, parts) in zip(videos, setups, strict=False):
        xy, frames = np.full((6, len(mice), 2, 2), 5, np.float32), np.zeros((6, *size, 3), np.uint8)
        for t in range(6):
            xy[t, 0, parts.index("nose")] = x, y = 8 + 6 * t, 8 + 9 * t
            frames[t, y - 4 : y + 4, x - 4 : x + 4] = 255
        other = 1 - parts.index("nose")
        xy[0, 0, other], xy[1, 0, other] = np.nan, size[::-1]
        write_tracks(Tracks(xy, mice, parts), video.tracking_path)
        write_video(frames, video.video_path, 10)
    columns = ["agent_id", "target_id", "action", "start_frame", "stop_frame"]
    videos[0].annotation_path.parent.mkdir(parents=True)
    bouts = pd.DataFrame([(1, 2, "attack", 1, 3), (1, 2, "huddle", 4, 6)], columns=columns)
    bouts.to_parquet(videos[0].annotation_path)
    return videos


@pytest.mark.parametrize(
    ("resize", "size"), [(64, (64, 64)), ((90, 70), (90, 70)), (None, (96, 128))]
)
def test_unlike_videos_share_a_batch_with_true_keypoints_and_labels(filmed, tmp_path, resize, size):
    with pytest.warns(DataWarning, match="no video_path: 3"):
        shard_dataset(filmed, tmp_path / "out", resize=resize)
    names = ["neck", "nose", "tail"], ["attack", "huddle", "rear"]
    assert ShardLayout.read(tmp_path / "out") == ShardLayout(*size, 2, *names)
    (batch,) = shard_loader(tmp_path / "out", 12, shuffle=False, device="cpu")
    for image, keypoints in zip(batch["image"], batch["keypoints"], strict=True):
        centre = (image[0] > 128).nonzero().float().mean(0) + 0.5
        np.testing.assert_allclose(keypoints[1, [1, 0]] * torch.tensor(size), centre, atol=0.75)
    first = [[0, 1, 0, 0, 1, 1]] * 2 + [[0, 1, 1, 0, 1, 1]] * 4
    second = [[0, 1, 0, 0, 0, 0]] * 2 + [[1, 1, 0, 0, 0, 0]] * 4
    assert batch["keypoints"][..., 2].tolist() == first + second
    labels = np.full((12, 2, 2, 3), -1)  # video 2 has no annotation file
    labels[:5, 0, 1, 0] = [0, 1, 1, 0, 0]
    labels[:5, 0, 1, 1] = labels[:5, 1, 0, 1] = [0, 0, 0, 0, 1]
    np.testing.assert_array_equal(batch["labels"], labels)


@pytest.mark.filterwarnings("ignore::mouse_feats.core.errors.DataWarning")
def test_the_command(filmed, tmp_path, capsys):
    command = ["shard", str(tmp_path), "--out", str(tmp_path / "out"), "--every", "4"]
    assert main(command) == 0
    assert "Wrote 4 frames" in capsys.readouterr().out
    with tarfile.open(tmp_path / "out" / "shard-000000.tar") as tar:
        assert json.load(tar.extractfile("2_00000004.json"))["frame"] == 4
    assert main(command) == 1
    assert main([*command, "--overwrite", "--full-size"]) == 0
    for flag in ("--every", "--resize", "--max-samples"):
        assert main([*command, "--overwrite", flag, "0"]) == 1
    filmed[1].video_path.unlink()
    assert main([*command, "--overwrite"]) == 1
    assert "2.mp4 is missing" in capsys.readouterr().err
    assert read_index(tmp_path / "out") == {"shard-000000.tar": 4}
