"""Simulated recordings with the set-up of a row of the real MABe table."""

import json

import pandas as pd

from mouse_feats.data.simulate import simulate_recording
from mouse_feats.data.video import parse_labeled


def recording_like(row, **options):
    return simulate_recording(
        mice=sum(pd.notna(row[f"mouse{m}_strain"]) for m in (1, 2, 3, 4)),
        fps=row["frames_per_second"],
        pix_per_cm=row["pix_per_cm_approx"],
        arena_cm=(row["arena_width_cm"], row["arena_height_cm"]),
        bodyparts=json.loads(row["body_parts_tracked"]),
        labeled=parse_labeled(row),
        video_id=row["video_id"],
        **options,
    )
