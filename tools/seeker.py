"""Measure the manual's figures for the seeker on real animals.

    python tools/seeker.py dataset VIDEO POSE FOLDER   the first two thirds, as FOLDER/data
    python tools/seeker.py measure VIDEO POSE RUN      follow each animal through the last third

RUN is from `mouse-feats seek train FOLDER/data`. `--whole` measures all of a video instead.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import mouse_feats as mf
from mouse_feats.bench.seeker import nearest_blob
from mouse_feats.formats.reading import read_pose
from mouse_feats.seeker.clips import body_centres, body_points, pose_mask, scaled_reader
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


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("action", choices=["dataset", "measure"])
    for name in ("video", "pose", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--animals", type=int)
    args = parser.parse_args()
    tracks = read_pose(args.pose, animals=args.animals).tracks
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
