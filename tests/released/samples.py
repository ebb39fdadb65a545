"""Write a tiny simulated example of every stored format.

    python tests/released/samples.py tests/released/VERSION

Run it once for a release that changes a format, into a new folder. An earlier folder stands for
what users have on their disks, and is never written again.
"""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import mouse_feats as mf
from mouse_feats.data.bouts import BOUT_COLUMNS
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.demo import _claim_folder
from mouse_feats.video import write_video

QUIET = {"device": "cpu", "progress": False}
PARTS = ["nose", "ear_left", "ear_right", "tail_base"]
CHASES = ["mouse1,mouse2,chase", "mouse2,mouse1,chase"]
WINDOWS = {"frames_in_window": 16, "window_len_seconds": 3}
NETWORK = {"model": {"width": 8, "depth": 1, "members": 1}, "features_config": WINDOWS}
FOLLOW = {"frame": 0, "point": (24, 24), "width": 6}
FEATURES = np.arange(24, dtype=np.float32).reshape(4, 2, 3)


def lookup(cache=None):
    for path in Path("data").rglob("*.parquet"):  # a cache checks these times, which git drops
        os.utime(path, (1e9, 1e9))
    config = mf.FeaturesConfig(bodyparts=PARTS, **WINDOWS)
    videos = mf.load_dataset("data", "test")
    return mf.FeaturesLookup(videos, config, mf.AugmentationsConfig(), "cpu", cache=cache)


def followed(video):
    """What the seeker's network says of a square in the first frame."""
    query = torch.zeros(1, 1, *video.shape[:3])
    query[0, 0, 0, 20:28, 20:28] = 1
    clip = torch.from_numpy(video).permute(3, 0, 1, 2)[None]
    return mf.load_seeker("seeker_run")(clip, query)[1].detach().numpy()


def write_labelled():
    """A dataset of format 2: a new action is scored in a suggested clip, and then in an audit's."""
    made = simulate_recording(seed=1, video_id=1, seconds=8, fps=5, bodyparts=PARTS, labeled=CHASES)
    videos = mf.write_dataset("labelled", [made])
    bouts = pd.DataFrame([(1, "mouse1", "self", "dig", 2, 6)], columns=BOUT_COLUMNS)
    for start, chance in [(0, None), (20, 0.25)]:
        clip = {"video_id": 1, "start_frame": start, "stop_frame": start + 10, "reason": "varied"}
        watched = pd.DataFrame([clip | {"probability": chance}])
        mf.add_labels(videos, bouts, watched, actions="dig", by="simulated")


def write_all():
    for split, ids in {"train": (1, 2, 3), "test": (4,)}.items():
        options = {"seconds": 20, "fps": 5, "bodyparts": PARTS, "rates": {"chase": 8}}
        made = [simulate_recording(seed=k, video_id=k, labeled=CHASES, **options) for k in ids]
        mf.write_dataset("data", made, split)
    write_labelled()
    brief = {"steps": 2, "batch_size": 2, **QUIET}
    longer = {"steps": 60, "batch_size": 8, "lr": 0.02, **QUIET}
    mf.train("data", "run", NETWORK, **longer)
    mf.train("data", "folded_run", NETWORK, folds=2, **longer)
    mf.pretrain("data", "pretrained_run", NETWORK, **brief)
    mf.predict("run", "data", "bouts.csv", **QUIET)
    mf.predict("folded_run", "data", "folded_bouts.csv", probabilities="probabilities", **QUIET)
    mf.report("data", "bouts.csv", "report.html", progress=False)

    mf.train_similar("data", "similarity_run", dim=8, **brief)
    mf.index_similar("similarity_run", "data", "index.h5", **QUIET)
    mf.search_similar("index.h5", 4, 2, 4, "hits.csv", top=3)

    scene = mf.simulate_scene(0, frames=8, size=48).video
    write_video(scene, "scene.mp4", 10)
    mf.train_seeker(None, "seeker_run", channels=8, frames=8, scenes=2, val_scenes=1, **brief)
    mf.seek_animal("seeker_run", "scene.mp4", "followed", **FOLLOW, **QUIET)
    np.savez_compressed("seeker_said.npz", video=scene[:4], flags=followed(scene[:4]))
    Path("bout.csv").write_text(
        "video_id,agent_id,target_id,action,start_frame,stop_frame,video_name\n"
        "1,mouse1,self,rear,2,4,scene\n"
    )
    mf.cut_clips("scene.mp4", "bout.csv", "cut", pad_seconds=0, progress=False)

    Path("demo").mkdir()
    _claim_folder(Path("demo"))
    mf.save_features("features.h5", {"cage": FEATURES})
    mf.write_shards(({"__key__": f"s{k}", "x.npy": FEATURES[k]} for k in range(4)), "shards")
    mf.write_shards([{"keypoints.json": [[0.25, 0.5, 1]]}], "normalized_shards")
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5, momentum=0.9)
    layer(torch.ones(1)).sum().backward()
    optimizer.step()
    mf.save_model(".", layer, optimizer, 7)

    for name in ("**/events", "**/fold_*", "*_run/checkpoint.pth", "**/*.lock"):  # only bulk
        for path in [*Path().glob(name)]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        write_all()
