"""Run each command on a simulated job, and on jobs ten times as large, under a memory cap (Linux).

    python tools/stress.py FOLDER

A job grows by longer videos, and by more of them. Each cell is CPU seconds and peak megabytes.
"""

import argparse
import contextlib
import os
import resource
import subprocess
import sys
from pathlib import Path

CAP = 3 * 2**30
SIZES = {"usual": (6, 120), "longer": (6, 1200), "more": (60, 120)}  # videos, and their seconds
COMMANDS = [
    "import pose --labels labels.csv --fps 30 --out data",
    "check data",
    "train data --out run --steps 10",
    "pretrain data --out pretrained --steps 10",
    "predict run data --out bouts.csv",
    "score data bouts.csv --include-trained",
    "agree labels.csv second.csv --fps 30",
    "export data bouts.csv --to boris --out exported",
    "export data bouts.csv --to nwb --out nwb",
    "measure data --px-per-cm 10 --out measured",
    "report data bouts.csv --measures measured --out report.html",
    "import pose --fps 30 --out fresh",
    "suggest fresh --minutes 3 --run run --out clips.csv",
    "labels add fresh labels.csv --watched clips.csv",
    "labels undo fresh",
    "similar train data --out alike --steps 10",
    "similar index alike data --out index.h5",
    "similar index pose data --out plain.h5",
    "similar search index.h5 --video cage0 --start 10 --end 12 --out hits.csv",
    "clips filmed filmed.csv --out clips --count {clips}",
    "shard filmed --out shards",
    "seek train filmed --out seeker --steps 10 --config seeker.toml",
    "seek track seeker filmed/0.mp4 --frame 0 --point 60,60 --width 9 --out followed",
]


def make(videos: int, seconds: int) -> None:
    """Write a lab's files, and a dataset with films that is an eighteenth as long."""
    import numpy as np
    import pandas as pd

    import mouse_feats as mf
    from mouse_feats.data.simulate import simulate_recording

    Path("pose").mkdir()
    labels = []
    for k in range(videos):
        one = simulate_recording(seed=k, seconds=seconds)
        names = [["x"], [f"mouse{m}" for m in one.tracks.mice], one.tracks.bodyparts, ["x", "y"]]
        levels = ["scorer", "individuals", "bodyparts", "coords"]
        points = one.tracks.xy.reshape(len(one.tracks.xy), -1).round(1)
        table = pd.DataFrame(points, columns=pd.MultiIndex.from_product(names, names=levels))
        table.to_csv(f"pose/cage{k}.csv")
        labels.append(one.bouts.drop(columns="video_id").assign(video=f"cage{k}"))
    pd.concat(labels).to_csv("labels.csv", index=False)
    pd.concat(labels)[np.arange(sum(map(len, labels))) % 5 > 0].to_csv("second.csv", index=False)

    Path("filmed").mkdir()
    small = {"seconds": seconds / 6, "pix_per_cm": 3}
    films = (
        simulate_recording(
            seed=k, video_id=k, film=f"filmed/{k}.mp4", video_path=f"{k}.mp4", **small
        )
        for k in range(videos // 3)
    )
    mf.write_dataset("filmed", films).bouts().to_csv("filmed.csv", index=False)
    Path("seeker.toml").write_text("val_scenes = 1\n")


def cost(command: str) -> str:
    """CPU seconds and peak megabytes, or how the command failed."""
    with Path("said.txt").open("w") as said:
        child = subprocess.Popen(
            [sys.executable, "-m", "mouse_feats", *command.split()],
            stdout=said,
            stderr=said,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP)),
        )
        _, status, used = os.wait4(child.pid, 0)
    if status:
        return f"FAILED: {Path('said.txt').read_text().strip()[-300:]}"
    return f"{used.ru_utime + used.ru_stime:.1f} s, {used.ru_maxrss / 1024:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    args = parser.parse_args()
    for name in args.sizes:
        (folder := args.folder / name).mkdir(parents=True)
        videos, seconds = SIZES[name]
        with contextlib.chdir(folder):
            if not (pid := os.fork()):  # a child's peak starts from its parent's size
                make(videos, seconds)
                os._exit(0)
            if os.waitpid(pid, 0)[1]:
                sys.exit(1)
            for command in COMMANDS:
                figures = cost(command.format(clips=videos * seconds // 720))
                print(name, command.partition(" --")[0], figures, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
