"""Measure the manual's figures for the seeker on real animals.

    python tools/seeker.py dataset VIDEO POSE FOLDER   the first two thirds, as FOLDER/data
    python tools/seeker.py measure VIDEO POSE RUN      follow each animal through the last third
    python tools/seeker.py halves VIDEO POSE RUN       follow each through each half, from 4 clicks

RUN is from `mouse-feats seek train FOLDER/data`. `--whole` measures all of a video instead.
"""

import argparse
import itertools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import mouse_feats as mf
from mouse_feats.bench.seeker import nearest_blob
from mouse_feats.formats.reading import read_pose
from mouse_feats.seeker.clips import body_centres, body_points, frame_step, pose_mask, scaled_reader
from mouse_feats.seeker.follow import Query, follow_pieces, open_query
from mouse_feats.video.encode import write_video


def part(video: Path, tracks: mf.Tracks, frames: slice, path: Path) -> mf.Tracks:
    """Write `frames` of the video to `path`, and return their tracks."""
    with mf.VideoReader(video) as film:
        write_video(film.frames(frames), path, film.fps)
    return mf.Tracks(tracks.xy[frames], tracks.mice, tracks.bodyparts)


def stays(place: np.ndarray, centres: np.ndarray, own: int, width: float) -> float:
    """The share of frames in which `place` is within a width of its animal, and no other nearer."""
    apart = np.linalg.norm(centres - place[:, None], axis=-1)[np.isfinite(centres[:, own, 0])]
    apart = np.nan_to_num(apart, nan=np.inf)
    return float(((apart.argmin(1) == own) & (apart[:, own] < width)).mean())


def measure(run: Path, video: Path, tracks: mf.Tracks, folder: Path) -> None:
    xy, frames = body_points(tracks)[0], len(tracks.xy)
    centres, swapped = body_centres(xy), tracks.xy.copy()
    planted = [(int(frames * a), int(frames * b)) for a, b in ((0.2, 0.3), (0.55, 0.6), (0.8, 1))]
    for start, stop in planted:
        swapped[start:stop, :2] = tracks.xy[start:stop, 1::-1]
    for own, mouse in enumerate(tracks.mice):
        ask = {"frame": 0, "point": tuple(centres[0, own]), "overwrite": True, "progress": False}
        found = mf.seek_animal(run, video, folder, tracks=tracks, **ask)
        with mf.VideoReader(video) as film, scaled_reader(film, found.width) as small:
            scale = np.divide(small.size, film.size)[::-1]
            query = pose_mask(xy[0, own] * scale, max(small.size))[: small.size[0], : small.size[1]]
            blobs = [np.argwhere(mask).mean(0)[::-1] + 0.5 for mask in nearest_blob(small, query)]
        places = {
            "seeker": found.track[["x", "y"]].to_numpy(),
            "nearest blob": np.array(blobs) / scale,
            "stays put": np.repeat(centres[:1, own], frames, axis=0),
        }
        print(f"animal {mouse}: {found}")
        for name, place in places.items():
            print(f"  {name}: on it in {stays(place, centres, own, found.width):.1%} of frames")
        swaps = mf.seek_animal(run, video, folder, tracks=replace(tracks, xy=swapped), **ask)
        spans = swaps.disagreements[["start_frame", "stop_frame"]].to_numpy().tolist()
        print(f"  swaps planted: {planted}; found: {spans}")


def answers(seeker: mf.Seeker, query: Query, xy: np.ndarray, half: range, at: int) -> Any:
    """The frames of `half` that the seeker looks at, and each tracker's places in them, for the
    animal whose points are `xy` in frame `at`."""
    with query.reader as small:
        frames = small[half.start : half.stop]
    scale = np.divide(small.size, small.source_size)[::-1]
    step, at = frame_step(small.fps, small.path), at - half.start
    looked = np.arange(at % step, len(half), step)
    place, given = np.empty((len(looked), 2)), (len(looked), query.mask, at // step)
    for rows, seen, _ in follow_pieces(seeker, lambda some: frames[looked[some]], *given):
        place[rows] = seen.place
    mask = pose_mask(xy * scale, max(small.size))[: small.size[0], : small.size[1]]
    earlier, later = ([*nearest_blob(frames[at::way], mask)] for way in (-1, 1))
    blobs = np.array([np.argwhere(one).mean(0)[::-1] + 0.5 for one in earlier[:0:-1] + later])
    return half.start + looked, {"seeker": place / scale, "nearest blob": blobs[looked] / scale}


def halves(run: Path, video: Path, tracks: mf.Tracks) -> None:
    """In each quarter of a half, click where the animals are well tracked and farthest apart."""
    (xy, share), seeker, film = body_points(tracks), mf.load_seeker(run), mf.VideoReader(video)
    centres, rows = body_centres(xy), []
    apart = np.where(share.min(1) > 0.7, np.linalg.norm(centres[:, 0] - centres[:, 1], axis=1), 0)
    near = np.nanmedian(np.linalg.norm(np.ptp(xy[share > 0.99], axis=1), axis=1)) / 2
    for name, frames in zip(("first", "second"), np.array_split(range(len(xy)), 2), strict=True):
        half = range(frames[0], frames[-1] + 1)
        for quarter, own in itertools.product(np.array_split(frames, 4), range(2)):
            at = int(quarter[apart[quarter].argmax()])
            query = open_query(film, at, None, tuple(centres[at, own]), None)
            looked, places = answers(seeker, query, xy[at, own], half, at)
            places["stays put"] = np.repeat(centres[[at], own], len(looked), axis=0)
            scores = {k: stays(place, centres[looked], own, near) for k, place in places.items()}
            click = {"half": name, "frame": at, "animal": own + 1, "width": query.width}
            rows.append(click | scores)
    table = pd.DataFrame(rows)
    print(table.round(2).to_string(index=False))
    print(f"The share of frames within half a body's length ({near:.0f} pixels) of the pose:")
    print(table.groupby("half")[[*places]].mean().round(3))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("action", choices=["dataset", "measure", "halves"])
    for name in ("video", "pose", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--animals", type=int)
    args = parser.parse_args()
    tracks = read_pose(args.pose, animals=args.animals).tracks
    if args.action == "halves":
        halves(args.folder, args.video, tracks)
        return
    frames = len(tracks.xy)
    cut = 0 if args.whole else frames * 2 // 3
    if args.action == "dataset":
        first = part(args.video, tracks, slice(cut), args.folder / "first.mp4")
        row = {"lab_id": "lab", "video_id": 1, "video_path": "../first.mp4"}
        row["frames_per_second"] = mf.VideoReader(args.video).fps
        mf.write_dataset(args.folder / "data", [mf.Recording(row, first)])
        return
    with tempfile.TemporaryDirectory() as scratch:
        last = part(args.video, tracks, slice(cut, frames), video := Path(scratch, "last.mp4"))
        measure(args.folder, video, last, Path(scratch, "out"))


if __name__ == "__main__":
    main()
