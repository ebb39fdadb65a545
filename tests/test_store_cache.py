"""The store's cache file, and the refusal of stores that do not fit."""

import io
import os
import pickle
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mouse_feats.bench.store import bench_store, format_store
from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.core.memory import free_host_memory
from mouse_feats.data.dataset import as_dataset
from mouse_feats.data.tracks import Tracks, write_tracks
from mouse_feats.data.video import Video
from mouse_feats.data.writer import Recording, write_dataset
from mouse_feats.lookup import cache, store
from mouse_feats.lookup.config import FeaturesConfig
from mouse_feats.lookup.lookup import FeaturesLookup

CPU, PARTS = torch.device("cpu"), ("nose", "tail")


def walk(frames, seed, mice=2):
    rng = np.random.default_rng(seed)
    xy = rng.uniform(0, 500, (frames, mice, 2, 2)).astype(np.float32)
    xy[1:-1][rng.random(xy[1:-1].shape) < 0.2] = np.nan
    return Tracks(xy, tuple(range(1, mice + 1)), PARTS)


def corpus(root, lengths=(300, 1, 70)):
    rows = [{"lab_id": "a", "video_id": 9 - k, "frames_per_second": 29.97} for k in range(9)]
    return write_dataset(root, [Recording(rows[k], walk(n, k)) for k, n in enumerate(lengths)])


def lookup(videos, path=None, parts=PARTS):
    config = FeaturesConfig(bodyparts=list(parts))
    return FeaturesLookup(videos, config, None, "cpu", cache=path)


def ask(made):
    batch = {"video_id": [9, 7], "agent": [1, 2], "target": [2, 1], "frame": [250.5, 69]}
    return made.preprocess_batch(batch, False)["agent_x"]


def assert_same(found, wanted):
    assert found.index.extents == wanted.index.extents
    assert found.index.keys == wanted.index.keys
    assert torch.equal(found.rows, wanted.rows)


@pytest.fixture
def videos(tmp_path):
    return corpus(tmp_path / "data")


@pytest.fixture
def path(tmp_path, videos):
    lookup(videos, made := tmp_path / "caches" / "train [1].store")
    return made


@given(st.lists(st.integers(1, 60), min_size=1, max_size=4), st.integers(1, 2000))
def test_cached_and_uploaded_rows_equal_those_in_memory(tmp_path_factory, lengths, piece):
    videos = corpus(root := tmp_path_factory.mktemp("any"), lengths)
    mapped = cache.cached_store(root / "c", videos, PARTS, CPU)
    assert_same(mapped, store.build_store(videos, PARTS, CPU))
    filled, missing = mapped.track(9, 2)
    np.testing.assert_array_equal(np.where(missing, np.nan, filled), walk(lengths[0], 0).xy[:, 1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "_PIECE_BYTES", piece)
        assert_same(cache._upload(mapped, CPU), mapped)


def test_reopening_decodes_nothing_and_needs_no_lock_or_memory(videos, path, monkeypatch):
    wanted = ask(lookup(videos))
    monkeypatch.setattr(cache, "StoreBuilder", None)
    monkeypatch.setattr(cache, "_turn_to_build", None)
    monkeypatch.setattr(store, "free_host_memory", lambda: 10)
    rows = [{**v.row, "genotype": "wt", "behaviors_labeled": None} for v in videos]
    assert torch.equal(ask(lookup(as_dataset(rows, videos[0].root, "train"), path)), wanted)


CHANGES = {
    "tracking file of video 9": lambda rows: rows,
    "lacks video 5": lambda rows: [*rows, {**rows[0], "video_id": 5}],
    "also holds video 8": lambda rows: rows[::2],
    "another order": lambda rows: rows[::-1],
    "cnt_frames of video 9": lambda rows: [{**rows[0], "cnt_frames": 400}, *rows[1:]],
    "frame rate of video 9": lambda rows: [{**rows[0], "frames_per_second": 30}, *rows[1:]],
    "labelled mice": lambda rows: [{**r, "behaviors_labeled": ["mouse3,self,rear"]} for r in rows],
    "body parts nose, tail": lambda rows: rows,
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_stale_cache_is_rebuilt_under_its_readers(videos, path, reason):
    before, file = lookup(videos, path), videos[0].tracking_path
    answer, stat = ask(before), file.stat()
    write_tracks(walk(300, 5), file.with_name("5.parquet"))
    if reason.startswith("tracking file"):  # even with its time put back
        write_tracks(walk(300, 6), file)
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    changed = as_dataset(CHANGES[reason]([dict(v.row) for v in videos]), videos[0].root, "train")
    parts = PARTS[::-1] if reason.startswith("body") else PARTS
    with pytest.warns(DataWarning, match=reason):
        assert_same(lookup(changed, path, parts).store, lookup(changed, None, parts).store)
    assert torch.equal(ask(before), answer)
    with pytest.raises(DataError, match="changed or removed"):
        pickle.loads(pickle.dumps(before))


@pytest.mark.parametrize("kept", [0, 50, 128, 9000, 23936, 23950, -1, "flipped", "longer"])
def test_a_cut_or_damaged_cache_is_rebuilt(videos, path, kept):
    whole = path.read_bytes()  # a header of 128 bytes, 23,808 of rows, and the description
    damaged = {"flipped": whole[:-9] + b"?" + whole[-8:], "longer": whole + b"\n"}
    path.write_bytes(damaged.get(kept) or whole[:kept])
    with pytest.warns(DataWarning, match="truncated or damaged" if kept else "empty"):
        lookup(videos, path)
    assert path.read_bytes() == whole


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"(744", b"(743"), (b"(744", b"(-44"), (b"8), }", b"8 , }"), (b"'<i4'", b"'|O' ")],
)
def test_a_damaged_header_is_rebuilt_and_nothing_unpickled(videos, path, old, new, monkeypatch):
    whole = path.read_bytes()
    path.write_bytes(whole.replace(old, new, 1))
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.warns(DataWarning, match="damaged"):
        lookup(videos, path)
    assert path.read_bytes() == whole


def test_numpy_reads_the_rows_of_a_cache(videos, path):
    np.testing.assert_array_equal(np.load(path).view("<i4"), lookup(videos).store.rows)


def test_a_cache_of_version_1_is_rebuilt(videos, path):
    whole = path.read_bytes()
    path.write_bytes((Path(__file__).parent / "released/0.1.0/tracks.cache").read_bytes())
    with pytest.warns(DataWarning, match="older format"):
        lookup(videos, path)
    assert path.read_bytes() == whole


@pytest.mark.filterwarnings("ignore:Rebuilding")
def test_a_cache_replaced_while_it_is_opened_gives_no_wrong_rows(videos, path, monkeypatch):
    lookup(videos, other := path.with_name("other"), PARTS[::-1])  # of the same shape
    open_memmap = cache.open_memmap

    def overtaken(*args):
        if other.exists():
            other.replace(path)
        return open_memmap(*args)

    monkeypatch.setattr(cache, "open_memmap", overtaken)
    assert_same(lookup(videos, path).store, lookup(videos).store)


def test_what_is_newer_or_not_ours_is_left_alone(videos, path):
    newer = path.read_bytes().replace(b"store_cache.2", b"store_cache.3", 1)
    np.save(array := io.BytesIO(), np.zeros((744, 8), np.int32))
    others = [b"m", b"m,n\n", b"notes on mouse_feats.store_cache\n", array.getvalue()]
    for content in [newer, newer[:60], *others]:
        path.write_bytes(content)
        with pytest.raises(DataError, match="is not a" if content in others else "Upgrade"):
            lookup(videos, path)
        assert path.read_bytes() == content
    with pytest.raises(DataError, match="is a folder"):
        lookup(videos, path.parent)
    with pytest.raises(DataError, match="cannot be written"):
        lookup(videos, path / "below a file")


def test_a_failed_build_keeps_the_old_cache_and_leaves_no_draft(videos, path):
    whole = path.read_bytes()
    path.with_name(f".{path.stem}.0123abcd.partial.store").write_text("of a killed process")
    write_tracks(walk(500, 0), videos[2].tracking_path)
    with pytest.warns(DataWarning), pytest.raises(DataError, match="cnt_frames is 70"):
        lookup(videos, path)
    assert path.read_bytes() == whole
    assert not [file for file in path.parent.iterdir() if "partial" in file.name]


def test_untracked_parts_are_warned_of_at_every_opening(videos, tmp_path):
    for _ in range(2):
        with pytest.warns(DataWarning, match="No video tracks any of paw"):
            lookup(videos, tmp_path / "c", ["paw"])


def test_a_pickle_holds_the_path_and_not_the_rows(videos, path):
    made = lookup(videos, path)
    assert len(pickle.dumps(made.store)) < 500 < made.nbytes
    assert torch.equal(ask(pickle.loads(pickle.dumps(made))), ask(made))


def test_those_who_start_together_build_once(videos, tmp_path, monkeypatch):
    write, writes = cache._write, []

    def slowly(*args):
        writes.append(time.sleep(0.2))
        write(*args)

    monkeypatch.setattr(cache, "_write", slowly)
    with warnings.catch_warnings(), ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda _: lookup(videos, tmp_path / "c"), range(4)))
    assert len(writes) == 1
    assert_same(made[0].store, made[3].store)


RANK = """
import sys, torch, mouse_feats as mf
from mouse_feats.lookup import cache
from operator import methodcaller
write = cache._write
cache._write = lambda *args: (print("built"), write(*args))
config = mf.FeaturesConfig(bodyparts=["nose"])
lookup = mf.FeaturesLookup(mf.load_dataset(sys.argv[1]), config, None, "cpu", cache=sys.argv[2])
batch = {"video_id": [9], "agent": [1], "target": [2], "frame": [5]}
ask = methodcaller("preprocess_batch", batch, False)
loader = torch.utils.data.DataLoader(
    [lookup], None, collate_fn=ask, num_workers=1, multiprocessing_context=sys.argv[3]
)
assert torch.equal(next(iter(loader))["agent_x"], ask(lookup)["agent_x"])
"""


@pytest.mark.slow
def test_ranks_and_their_workers_share_one_build(videos, tmp_path):
    command = [sys.executable, "-c", RANK, videos[0].root, tmp_path / "c", "spawn"]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(rank.communicate(timeout=300)[0] for rank in ranks) == ["", "built\n"]
    assert [rank.returncode for rank in ranks] == [0, 0]


def test_what_will_not_fit_is_refused_before_any_track_is_read(videos, tmp_path, monkeypatch):
    monkeypatch.setattr(Video, "points", None)
    monkeypatch.setattr(store, "free_host_memory", lambda: 2000)
    with pytest.raises(DataError, match=r"needs 23.81 kB, and cpu has 2.00 kB free.*cache=PATH"):
        lookup(videos)  # 2 x 371 rows and 2 spare, of 32 bytes
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=3000))
    with pytest.raises(DataError, match=r"its disk has 3.00 kB free"):
        lookup(videos, tmp_path / "c")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1000, 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 700)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 200)
    for build in (store.build_store, lambda *args: cache.cached_store(tmp_path / "c", *args)):
        with pytest.raises(DataError, match=r"cuda:0 has 1.50 kB free.*device='cpu'"):
            build(videos, PARTS, torch.device("cuda:0"))
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize(("limit", "free"), [(5000, 3500), (2**63 - 4096, 8192), (1000, 0)])
def test_free_memory_heeds_a_version_1_cgroup(tmp_path, limit, free):
    files = {
        "proc/meminfo": "MemTotal: 16 kB\nMemAvailable: 8 kB",
        "proc/self/cgroup": "3:cpu,cpuacct:/x\n2:memory:/not/mounted/here",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": str(limit),
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "2000",
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 400\ntotal_active_file 100",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_host_memory(tmp_path) == free


def test_many_threads_decode_only_what_the_budget_allows(tmp_path, monkeypatch):
    videos, read, busy, seen = corpus(tmp_path, [50] * 8), Video.points, set(), []

    def watched(video):
        busy.add(threading.get_ident())
        time.sleep(0.02)
        seen.append(len(busy))
        busy.remove(threading.get_ident())
        return read(video)

    monkeypatch.setattr(Video, "points", watched)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(store, "_LEAST_BUDGET", 2 * 200 * store._POINT_BYTES)
    lookup(videos)
    assert max(seen) <= 2


@pytest.mark.slow
def test_the_benchmark_reports_every_figure():
    result = bench_store("cpu", videos=10, frames=200, batch_size=8, repeats=1)
    assert result["store_bytes"] > 96 * result["data"]["animal_frames"] == 96 * 4000
    assert "reopening the cache" in format_store(result)
