"""Measure the manual's out-of-fold accuracy figures, on the training split of a dataset.

    python tools/accuracy.py DATASET OUT [VARIANT...]

Each variant is trained on the same three folds with two seeds, one thread a run. Finished runs are
kept in OUT, so the script can be stopped and started again. The test split is never opened.
"""

import argparse
import multiprocessing
import shutil
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import mouse_feats as mf
from mouse_feats.bench import boosted_trees

SEEDS = (0, 1)
ONE = {"members": 1}
SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "one": {"model": ONE},  # all below have one member too, at a third of the cost
    "no_context": {"model": ONE, "context_seconds": 0},
    "adamw": {"model": ONE, "optimizer": "adamw", "lr": 3e-3, "weight_decay": 0.05},
    "no_fade": {"model": ONE | {"fade": 0}},
    "pretrained": {"model": ONE},
    "shuffled": {"model": ONE},
}
FEW = ["4", "4_pretrained", "12", "12_pretrained"]


def shuffled(videos: mf.Dataset, out: Path, seed: int) -> mf.Dataset:
    """The same tracks, each with the labels of another video, from its first scored frame."""
    order, made = np.random.default_rng(seed).permutation(len(videos)).tolist(), []
    for own, other in zip(order, order[1:] + order[:1], strict=True):
        video, bouts = videos[own], videos[other].bouts()
        assert bouts is not None
        edges, shift = (
            ["start_frame", "stop_frame"],
            video.scored[0][0] - videos[other].scored[0][0],
        )
        bouts[edges] = (bouts[edges] + shift).clip(0, video.n_frames)
        made.append(mf.Recording(video.row, video.tracks(), bouts.assign(video_id=video.video_id)))
    return mf.write_dataset(out, made, overwrite=True)


def trees(dataset: Path, folds: Sequence[Sequence[int]]) -> pd.DataFrame:
    """Counts of frames for the baseline, which is fitted and tuned as usual outside each fold."""
    ids = [video.video_id for video in mf.load_dataset(dataset, "train")]
    videos, rows = dict(zip(ids, boosted_trees.load(dataset, "train"), strict=True)), []
    for fold in folds:
        models, cuts = boosted_trees.fit([videos[k] for k in ids if k not in fold])
        for k in fold:
            truth, p = boosted_trees.probabilities(models, [videos[k]])
            counts = (
                x.sum(0) for x in (truth & (p > cuts), ~truth & (p > cuts), truth & (p <= cuts))
            )
            rows += [(k, *row) for row in zip(videos[k][3], *counts, strict=True)]
    return pd.DataFrame(rows, columns=["video_id", "action", "tp", "fp", "fn"])


def measure(dataset: Path, out: Path, name: str, seed: int) -> pd.DataFrame:
    """Counts of frames and bouts for every video, from a model that never saw its labels."""
    folder = out / f"{name}-{seed}"
    if (kept := folder / "counts.csv").exists():
        return pd.read_csv(kept)
    if name == "trees":  # which have one seed
        if seed != SEEDS[0]:
            return pd.DataFrame()
        measure(dataset, out, "one", seed)
        folds = [fold.videos for fold in mf.load_run(out / f"one-{seed}").learnt.folds]
        folder.mkdir(exist_ok=True)
        trees(dataset, folds).to_csv(kept, index=False)
        return pd.read_csv(kept)
    videos = mf.load_dataset(dataset, "train")
    how: dict[str, Any] = {"seed": seed, "resume": True, "progress": False}
    if name.endswith("pretrained"):
        if not (out / f"pretraining-{seed}/run.json").exists():
            mf.pretrain(videos, out / f"pretraining-{seed}", model=ONE, **how)
        how["init"] = out / f"pretraining-{seed}"
    if name == "no_context" and not folder.exists():  # the same weights, tuned again
        measure(dataset, out, "one", seed)
        shutil.copytree(out / f"one-{seed}", folder, ignore=shutil.ignore_patterns("counts.csv"))
    if name == "shuffled":
        videos = shuffled(videos, folder / "data", seed)
    if name in SETTINGS:
        scores = mf.train(videos, folder, SETTINGS[name], folds=3, **how).scores
        assert scores is not None
        counts = scores.counts
    else:  # plain training on a few videos from outside each fold
        measure(dataset, out, "one", seed)
        rng, found = np.random.default_rng(seed), []
        for k, fold in enumerate(mf.load_run(out / f"one-{seed}").learnt.folds):
            rest = rng.permutation([v.video_id for v in videos if v.video_id not in fold.videos])
            few = videos.subset(rest[: int(name.split("_")[0])].tolist())
            run = mf.train(few, folder / str(k), model=ONE, **how)
            held = videos.subset(fold.videos)
            found.append(mf.score(held, mf.predict(run, held, progress=False)).counts)
        counts = pd.concat(found, ignore_index=True)
    counts.to_csv(kept, index=False)
    return counts


def measure_all(dataset: Path, out: Path, names: Sequence[str], seed: int) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mf.DataWarning)
    for name in names:
        if len(counts := measure(dataset, out, name, seed)):
            print(f"{name}, seed {seed}: {mean_f1([counts]):.3f}", flush=True)


def mean_f1(runs: Sequence[pd.DataFrame], weights: Any = 1) -> Any:
    """The mean over runs and actions, with the videos counted `weights` [..., videos] times."""
    each = []
    for counts in filter(len, runs):
        table = counts.pivot_table(["tp", "fp", "fn"], "video_id", "action", "sum", fill_value=0)
        tp, fp, fn = (
            np.ones(len(table)) * weights @ table[c].to_numpy() for c in ("tp", "fp", "fn")
        )
        each.append((2 * tp / np.maximum(2 * tp + fp + fn, 1)).mean(-1))
    return np.mean(each, 0)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("variants", nargs="*", default=[*SETTINGS, *FEW, "trees"])
    args = parser.parse_args()
    with ProcessPoolExecutor(len(SEEDS), multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(measure_all, args.dataset, args.out, args.variants, s) for s in SEEDS]
        for job in jobs:
            job.result()

    runs = {n: [measure(args.dataset, args.out, n, seed) for seed in SEEDS] for n in args.variants}
    count = runs[args.variants[0]][0]["video_id"].nunique()
    resamples = np.random.default_rng(0).multinomial(count, [1 / count] * count, 2000)
    for name, own in runs.items():
        low, high = np.quantile(drawn := mean_f1(own, resamples), [0.025, 0.975])
        line = f"{name:14}{mean_f1(own):.3f} [{low:.3f}, {high:.3f}]"
        if base := runs.get(name.removesuffix("_pretrained") if name in FEW else "one"):
            low, high = np.quantile(drawn - mean_f1(base, resamples), [0.025, 0.975])
            line += f"  difference {mean_f1(own) - mean_f1(base):+.3f} [{low:+.3f}, {high:+.3f}]"
        print(line)


if __name__ == "__main__":
    main()
