"""Measure the manual's figures for similarity search.

    python tools/retrieval.py moments DATASET RUN [--split S]   precision at 10, and the shortlist
    python tools/retrieval.py copies VIDEOS RUN [--seed N]      finding the source of a copy
    python tools/retrieval.py scale RUN                         a search of 100 simulated hours

RUN is from `mouse-feats similar train`; for `scale`, on simulated mice such as the demo's. For
`moments` it may be the word `pose`.
"""

import argparse
import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import mouse_feats as mf
from mouse_feats.bench import boosted_trees
from mouse_feats.bench.timing import peak_bytes
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.data.spans import covered
from mouse_feats.similarity.run import SimilarityRun
from mouse_feats.video.encode import write_video


def neighbours(vectors: dict[int, Any], video: int, frame: int, apart: int) -> list[Any]:
    """The ten nearest frames of other videos, at least `apart` from one another."""
    query, hits = vectors[video][frame], []
    far = {k: np.square(own[::8] - query).sum(1) for k, own in vectors.items() if k != video}
    for _ in range(10):
        k = min(far, key=lambda k: far[k].min())
        hits.append((k, best := 8 * int(far[k].argmin())))
        far[k][np.abs(8 * np.arange(len(far[k])) - best) < apart] = np.inf
    return hits


def moments(args: argparse.Namespace, scratch: Path) -> None:
    whole = mf.load_dataset(args.path, args.split)
    videos, rng = whole[: args.videos], np.random.default_rng(0)
    mf.index_similar(args.run, videos, scratch / "index.h5", progress=False)
    index, bouts, fps = mf.SimilarityIndex(scratch / "index.h5"), videos.bouts(), videos[0].fps
    spans = {
        key: own[["start_frame", "stop_frame"]].to_numpy().tolist()
        for key, own in bouts.groupby(["video_id", "action"])
    }

    tracks = zip(videos, boosted_trees.load(args.path, args.split), strict=False)
    features = {
        v.video_id: pd.DataFrame(boosted_trees.frame_features(xy)) for v, (xy, *_) in tracks
    }
    every = pd.concat(features.values())
    features = {k: (own - every.mean()) / (every.std() + 1e-6) for k, own in features.items()}

    def pooled(seconds: Sequence[float], unit: bool) -> dict[int, Any]:
        found = {}
        for k, own in features.items():
            rolled = (own.rolling(round(s * fps), center=True, min_periods=1) for s in seconds)
            means = [r.mean().to_numpy(np.float32) for r in rolled]
            found[k] = np.hstack([m / np.linalg.norm(m, axis=1)[:, None] ** unit for m in means])
        return found

    baselines = {
        "baseline": pooled([2], False),
        "by cosine": pooled([2], True),
        "with context": pooled([2, 8, 30], True),
    }
    rows, kept = [], []
    for action, own in bouts.groupby("action"):
        for bout in own.iloc[rng.permutation(len(own))[: args.queries]].itertuples():
            video = videos.video(bout.video_id)
            frame = int(
                np.clip((bout.start_frame + bout.stop_frame) / 2, fps, video.n_frames - fps)
            )

            def ours(query: Any = (video.video_id, frame / fps), **options: Any) -> list[Any]:
                hits = index.search(
                    query[0], query[1] - 1, query[1] + 1, other_videos=True, **options
                )
                return list(
                    zip(hits.video_id, (hits.start_frame + hits.stop_frame) // 2, strict=True)
                )

            found = {
                n: neighbours(v, video.video_id, frame, round(3 * fps))
                for n, v in baselines.items()
            }
            found |= {f"context {c:g}": ours(context=c) for c in args.contexts} | {"ours": ours()}
            if rng.random() < args.exhaustive:
                kept.append(len({*found["ours"]} & {*ours(shortlist=10**9)}) / 10)
            others = [v for v in videos if v is not video]
            true = own.query("video_id != @video.video_id").eval("stop_frame - start_frame").sum()
            row = {"action": action, "chance": true / sum(v.n_frames for v in others)}
            for name, hits in found.items():
                right = [covered(spans.get((k, action), []), np.array([f]))[0] for k, f in hits]
                row[name] = np.mean(right)
            rows.append(row)
    table = (groups := pd.DataFrame(rows).groupby("action")).mean()
    table.loc["mean"] = table.mean()
    print(table.assign(queries=groups.size()).round(3).to_string())
    print(f"ours / baseline: {table.loc['mean', 'ours'] / table.loc['mean', 'baseline']:.2f}")
    if kept:
        print(f"shortlist: {np.mean(kept):.1%} of the exhaustive top 10 ({len(kept)} queries)")


def thumbnails(frames: Any) -> Any:
    """Raw pixels: 32 x 32 grey, less their mean and of length 1."""
    x = mf.resize_frame(frames, (32, 32)).mean(-1).reshape(len(frames), -1)
    x = x - x.mean(1, keepdims=True)
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def copies(args: argparse.Namespace, scratch: Path) -> None:
    paths = [path for path in sorted(args.path.glob("*.mp4")) if mf.VideoReader(path).duration > 4]
    readers, rng = (
        [mf.VideoReader(path, resize=256) for path in paths],
        np.random.default_rng(args.seed),
    )
    films, rows = [reader[:] for reader in readers], []
    pixels = [thumbnails(film) for film in films]
    mf.index_similar(args.run, paths, scratch / "sources.h5", progress=False)
    run, lengths = (
        SimilarityRun.load(args.run),
        np.array([reader.duration - 3 for reader in readers]),
    )
    for _ in range(args.trials):  # any 3 s of the footage, cropped, re-timed and brightened
        k = rng.choice(len(films), p=lengths / lengths.sum())
        fps, start, speed = readers[k].fps, rng.random() * lengths[k], 1.25 ** rng.uniform(-1, 1)
        passage = films[k][int(start * fps) : int((start + 3) * fps)]
        size, share = np.array(passage.shape[1:3]), rng.uniform(0.75, 0.9)
        (y, x), (h, w) = (
            (rng.random(2) * size * (1 - share)).astype(int),
            (size * share // 2 * 2).astype(int),
        )
        copy = passage[np.arange(0, len(passage), speed).astype(int), y : y + h, x : x + w]
        copy = (copy * rng.uniform(1.1, 1.4) + rng.uniform(0, 20)).clip(0, 255).astype(np.uint8)
        write_video(copy, scratch / "copy.mp4", fps)
        (scratch / "index.h5").write_bytes((scratch / "sources.h5").read_bytes())
        mf.index_similar(run, scratch / "copy.mp4", scratch / "index.h5", progress=False)
        hit = mf.search_similar(scratch / "index.h5", "copy", 0, len(copy) / fps, top=1).iloc[0]
        ours = (
            hit.video_name == paths[k].stem
            and abs((hit.start_s + hit.stop_s) / 2 - start - 1.5) <= 0.5
        )

        query, best = thumbnails(mf.VideoReader(scratch / "copy.mp4")[:]), []
        for j, own in enumerate(pixels):  # scored as ours is: each frame's best match, averaged
            width = round(len(copy) / fps * readers[j].fps)
            scores = (
                np.lib.stride_tricks.sliding_window_view(query @ own.T, width, 1).max(2).mean(0)
            )
            best.append((scores.max(), j, (scores.argmax() + width / 2) / readers[j].fps))
        raw = max(best)[1] == k and abs(max(best)[2] - start - 1.5) <= 0.5
        # Something moves if, in each half, some pixels change by a quarter of their range.
        halves = (np.ptp(half[..., 1], axis=0) for half in np.array_split(passage, 2))
        moves = all((change > 64).sum() >= 20 for change in halves)
        rows.append({"video": paths[k].stem, "moves": moves, "ours": ours, "raw pixels": raw})
    table = pd.DataFrame(rows)
    for by in (["video", "moves"], "moves", lambda _: "all"):
        groups = table.groupby(by)
        print(groups[["ours", "raw pixels"]].mean().assign(trials=groups.size()).round(3))


def timed_searches(path: Path) -> tuple[float, float, float]:
    with mf.SimilarityIndex(path) as index:
        before, taken, rng = peak_bytes() or 0, [], np.random.default_rng(0)
        for video in rng.choice(index.streams["video_id"], 20):
            began, start = time.perf_counter(), rng.uniform(0, 590)
            assert len(index.search(video, start, start + 2)) == 10
            taken.append(time.perf_counter() - began)
    return float(np.median(taken)), max(taken), ((peak_bytes() or 0) - before) / 1e6


def scale(args: argparse.Namespace, scratch: Path) -> None:
    parts = SimilarityRun.load(args.run).encoder.facts["skeletons"][0]

    def recordings(ids: range) -> Iterator[mf.Recording]:
        for k in ids:
            yield simulate_recording(
                seed=k, video_id=k, seconds=600, mice=2, fps=15, bodyparts=parts
            )

    for hours in (10, 100):
        if not (index := scratch / f"{hours}.h5").exists():
            for first in range(0, 6 * hours, 60):
                made = recordings(range(first, first + 60))
                videos = mf.write_dataset(scratch / "data", made, overwrite=True)
                mf.index_similar(args.run, videos, scratch / "growing.h5", progress=False)
            shutil.copy(scratch / "growing.h5", index)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            median, most, grown = pool.submit(timed_searches, index).result()
        size = index.stat().st_size / 1e6
        print(
            f"{hours} h, {size:.0f} MB: {median:.3f} s, at most {most:.3f}; memory +{grown:.0f} MB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("measure", choices=["moments", "copies", "scale"])
    parser.add_argument("path", type=Path, nargs="?")
    parser.add_argument("run")
    parser.add_argument("--split", default="test")
    parser.add_argument("--videos", type=int, help="only the first so many")
    parser.add_argument("--queries", type=int, default=100, help="at most, for each action")
    parser.add_argument("--contexts", type=float, nargs="*", default=[0])
    parser.add_argument("--exhaustive", type=float, default=0.15, help="the share of queries")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the files, to use them again")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        globals()[args.measure](args, args.keep or Path(scratch))


if __name__ == "__main__":
    main()
