"""Measure the figures of the accuracy guide.

    python tools/accuracy.py OUT DATASET... [--variants a,b] [--seeds N] [--test]

Each variant is trained on the same three folds of each training split, one thread a run. Finished
runs are kept in OUT, so the script can be stopped and started again. Only --test opens test splits.
"""

import argparse
import multiprocessing
import shutil
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import mouse_feats as mf
from mouse_feats.behavior.config import PLAIN
from mouse_feats.bench import boosted_trees, boosted_trees_any
from mouse_feats.data.tracks import without_unsure

WINDOW = {"window_len_seconds": 17.0, "frames_in_window": 256}
FIXED = {"steps": 500, "batch_size": 16, "weight_decay": 0.3, "features_config": WINDOW}
SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "no_gates": {"model": {"gates": 0}},
    "all_pairs": {"model": {"anchors": 0}},
    "no_damage": {"damage": PLAIN["damage"]},
    "fixed": FIXED,
    "context": {"context_seconds": 50},
    "released": PLAIN | FIXED | {"smooth_seconds": 0.2, "context_seconds": 50},
}
SAME_WEIGHTS = ["context"]  # as the defaults', tuned again
QUIET: dict[str, Any] = {"progress": False}


def jitter(tracks: mf.Tracks) -> mf.Tracks:
    noise = np.random.default_rng(0).normal(0, 2, tracks.xy.shape).astype(np.float32)
    return replace(tracks, xy=tracks.xy + noise)


def unsure(tracks: mf.Tracks) -> mf.Tracks:
    return replace(tracks, xy=without_unsure(tracks.xy, tracks.confidence, 0.6))


def changed(videos: mf.Dataset, change: Callable[[mf.Tracks], mf.Tracks]) -> mf.Dataset:
    return videos.changed(lambda video: replace(video, in_memory=change(video.tracks())))


def trees(dataset: Path, split: str, folds: Sequence[Sequence[int]]) -> pd.DataFrame:
    """Counts of frames for the baseline, which is fitted and tuned as usual outside each fold."""
    baseline: Any = boosted_trees if mf.load_dataset(dataset)[0].undirected else boosted_trees_any
    parts: list[str] = []

    def read(name: str) -> list[Any]:
        if baseline is boosted_trees_any:
            return [(one[4], one) for one in baseline.pairs(dataset, name, parts)]
        ids = mf.load_dataset(dataset, name).table["video_id"]
        return [*zip(ids, baseline.load(dataset, name), strict=True)]

    known, rows = read("train"), []
    asked = known if split == "train" else read(split)
    for fold in folds:
        models, cuts = baseline.fit([one for k, one in known if split != "train" or k not in fold])
        for k, one in (own for own in asked if own[0] in fold):
            truth, p = baseline.probabilities(models, [one])
            counts = truth & (p > cuts), ~truth & (p > cuts), truth & (p <= cuts)
            rows += [(k, *row) for row in zip(one[3], *(x.sum(0) for x in counts), strict=True)]
    return pd.DataFrame(rows, columns=["video_id", "action", "tp", "fp", "fn"])


def trained(dataset: Path, folder: Path, settings: dict[str, Any], **more: Any) -> Any:
    if (folder / "run.json").exists():
        return mf.load_run(folder)
    return mf.train(dataset, folder, settings, resume=True, **more, **QUIET)


def out_of_fold(dataset: Path, out: Path, name: str, seed: int) -> pd.DataFrame:
    """Counts of frames and bouts for every video, from a model that never saw its labels."""
    folder, first = out / f"{name}-{seed}", out / f"defaults-{seed}"
    how = {
        "folds": 3,
        "seed": seed,
        "group_by": "cage" * ("cage" in mf.load_dataset(dataset).table),
    }
    if name == "trees":
        folds = trained(dataset, first, {}, **how).learnt.folds
        return trees(dataset, "train", [fold.videos for fold in folds])
    if name in SAME_WEIGHTS and not folder.exists():
        shutil.copytree(first, folder, ignore=shutil.ignore_patterns("run.json"))
    run = trained(dataset, folder, SETTINGS[name], **how)
    return pd.DataFrame(run.learnt.counts)


def on_test(dataset: Path, out: Path, name: str, seed: int) -> pd.DataFrame:
    """Counts for the test split: as it is, or with its tracks changed."""
    videos = mf.load_dataset(dataset, "test")
    if name == "test_trees":
        return trees(dataset, "test", [[video.video_id for video in videos]])
    folds = 5 if name == "test_folds" else 1
    run = trained(dataset, out / f"folds_{folds}-{seed}", {}, folds=folds, seed=seed)
    if change := {"test_jitter": jitter, "test_unsure": unsure}.get(name):
        videos = changed(videos, change)
    return mf.score(videos, mf.predict(run, videos, **QUIET)).counts


def measure(dataset: Path, out: Path, names: Sequence[str], seed: int) -> list[pd.DataFrame]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mf.DataWarning)
    (out := out / dataset.name).mkdir(parents=True, exist_ok=True)
    for name in names:
        if not (kept := out / f"{name}-{seed}.csv").exists():
            counts = (on_test if name.startswith("test") else out_of_fold)(dataset, out, name, seed)
            counts.to_csv(kept, index=False)
            print(f"{dataset.name}, {name}, seed {seed}: {mean_f1([counts])[0]:.3f}", flush=True)
    return [pd.read_csv(out / f"{name}-{seed}.csv") for name in names]


def mean_f1(runs: Sequence[pd.DataFrame], seed: int = 0) -> Any:
    """The mean over runs and actions, and then the same for 2,000 resamples of the videos."""
    each = []
    for counts in runs:
        table = counts.pivot_table(["tp", "fp", "fn"], "video_id", "action", "sum", fill_value=0)
        drawn = np.random.default_rng(seed).multinomial(n := len(table), [1 / n] * n, 2000)
        tp, fp, fn = (
            np.vstack([np.ones(n), drawn]) @ table[c].to_numpy() for c in ("tp", "fp", "fn")
        )
        each.append((2 * tp / np.maximum(2 * tp + fp + fn, 1)).mean(-1))
    return np.mean(each, 0)


def interval(drawn: Any, sign: str = "") -> str:
    low, high = np.quantile(drawn[1:], [0.025, 0.975])
    return f"{drawn[0]:{sign}.3f} [{low:{sign}.3f}, {high:{sign}.3f}]"


def totals(runs: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """By action: frame and bout F1, the errors of counts, and the bias in quiet and busy videos."""
    counts, rows = pd.concat(runs), {}
    for action, own in counts.groupby("action"):
        busy = own["true_seconds"] > own["true_seconds"].median()
        total, halves = own.sum(numeric_only=True), own.groupby(busy).sum(numeric_only=True)
        bias = (halves["predicted_seconds"] / halves["true_seconds"]).reindex([False, True])
        errors = (own["predicted_bouts"] - own["true_bouts"]).abs()
        rows[action] = {
            "f1": 2 * total["tp"] / (2 * total["tp"] + total["fp"] + total["fn"]),
            "bout_f1": 2 * total["matched_50"] / (total["true_bouts"] + total["predicted_bouts"]),
            "count_bias": total["predicted_bouts"] / total["true_bouts"] - 1,
            "count_error": errors.sum() / total["true_bouts"],
            "time_quiet": bias[False],
            "time_busy": bias[True],
        }
    return pd.DataFrame(rows).T.round(2)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--variants", default=",".join([*SETTINGS, "trees"]))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--test", action="store_true")
    args = parser.parse_args()
    names = [*dict.fromkeys(["defaults", *args.variants.split(",")])]
    tests = ["test", "test_jitter", "test_unsure", "test_trees", "test_folds"] * args.test
    found: dict[Path, dict[str, list[pd.DataFrame]]] = {dataset: {} for dataset in args.datasets}
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        jobs = []
        for dataset in args.datasets:
            for seed in range(args.seeds):  # the trees and the test split get one
                own = [name for name in names + tests if not seed or name in SETTINGS]
                jobs.append((dataset, own, pool.submit(measure, dataset, args.out, own, seed)))
        for dataset, own, job in jobs:
            for name, counts in zip(own, job.result(), strict=True):
                found[dataset].setdefault(name, []).append(counts)

    for name in names + tests:
        drawn = [mean_f1(runs[name], k) for k, runs in enumerate(found.values())]
        base = [
            mean_f1(runs["test" if name in tests else "defaults"], k)
            for k, runs in enumerate(found.values())
        ]
        for title, own, usual in zip(
            [d.name for d in found] + ["mean"],
            [*drawn, np.mean(drawn, 0)],
            [*base, np.mean(base, 0)],
            strict=True,
        ):
            print(f"{name:12} {title:10} {interval(own)}  difference {interval(own - usual, '+')}")
    for dataset, runs in found.items():
        for name in ("defaults", "context", "released"):
            if name in runs:
                print(f"\n{dataset.name}, {name}\n{totals(runs[name]).to_string()}")


if __name__ == "__main__":
    main()
