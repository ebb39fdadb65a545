import multiprocessing
import subprocess
import sys

import numpy as np
import pytest

from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording, write_dataset

# The parent uses threads first, and the workers then need a pool of their own.
WORKERS = """
import sys
from functools import partial
from types import SimpleNamespace

sys.modules["pydantic"] = None  # as on a GPU machine that lacks it

import torch

from mouse_feats.data.dataset import load_dataset
from mouse_feats.lookup import FeaturesLookup, kernel


def windows(lookup, frame):
    import multiprocessing, threading

    torch.set_num_threads(2)
    asked = {"video_id": 1, "agent": 1, "target": 1, "frame": frame}
    batch = lookup.preprocess_batch({k: [v] * 4000 for k, v in asked.items()}, False)
    if multiprocessing.parent_process():
        assert any("lookup" in thread.name for thread in threading.enumerate())
    x = batch["agent_x"].numpy()
    return x[:, 2].min().item(), x[:, 2].max().item()


if __name__ == "__main__":
    features = SimpleNamespace(bodyparts=["nose"], window_len_seconds=1, frames_in_window=5)
    lookup = FeaturesLookup(load_dataset(sys.argv[1]), features, None, "cpu")
    assert windows(lookup, 9) == (9, 9)
    assert kernel._kernel()._cache.cache_path
    loader = torch.utils.data.DataLoader(
        range(4),
        batch_size=None,
        collate_fn=partial(windows, lookup),
        num_workers=2,
        multiprocessing_context=sys.argv[2],
        timeout=120,
    )
    assert [tuple(pair) for pair in loader] == [(k, k) for k in range(4)]
    assert windows(lookup, 8) == (8, 8)
"""


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_works_in_loader_workers_after_the_parent_and_without_pydantic(tmp_path, start):
    if start not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {start}")
    xy = np.arange(20, dtype=np.float32).reshape(20, 1, 1, 1).repeat(2, -1)
    row = {"lab_id": "lab", "video_id": 1, "frames_per_second": 10}
    write_dataset(tmp_path / "data", [Recording(row, Tracks(xy, (1,), ("nose",)))])
    (script := tmp_path / "workers.py").write_text(WORKERS)
    subprocess.run([sys.executable, script, tmp_path / "data", start], check=True, timeout=240)
