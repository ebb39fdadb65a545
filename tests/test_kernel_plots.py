"""What a real Jupyter kernel shows of our plots, and what the ethogram draws."""

import dataclasses
import os
import textwrap

import numpy as np
import pandas as pd
import pytest
from jupyter_client.manager import start_new_kernel

from mouse_feats.core.errors import DataError
from mouse_feats.data.provenance import Provenance, Searched, attach_provenance
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.data.writer import write_dataset
from mouse_feats.review.ethogram import plot_ethogram


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    options = {"seconds": 30, "labeled": ["sniff"]}
    recordings = [
        simulate_recording(
            seed=k, video_id=k, video_name=f"day{k}", condition="ab"[k % 2], **options
        )
        for k in (1, 2, 3)
    ]
    return write_dataset(tmp_path_factory.mktemp("videos"), recordings)


@pytest.fixture
def pictures(videos):
    "Run a cell in a fresh kernel that has `mf` and `videos`, and count the pictures under it."
    env = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    manager, client = start_new_kernel(startup_timeout=300, env=env)

    def run(code):
        messages = []
        reply = client.execute_interactive(
            textwrap.dedent(code), output_hook=messages.append, timeout=300
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        return sum("image/png" in message["content"].get("data", ()) for message in messages)

    try:
        run(f"import mouse_feats as mf; videos = mf.load_dataset({str(videos.root)!r})")
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_plot_appears_once_however_it_is_called(pictures):
    assert pictures("mf.plot_ethogram(videos[0])") == 1
    assert pictures("import matplotlib.pyplot as plt") == 0
    for cell, expected in {
        "mf.plot_ethogram(videos[0])": 1,
        "figure = mf.plot_ethogram(videos[0])": 1,
        "figure": 1,
        "display(mf.plot_ethogram(videos[0]))": 1,
        "mf.plot_ethogram(videos[0]); plt.show()": 1,
        "plt.close(mf.plot_ethogram(videos[0]))": 0,
        "for video in videos[:2]: mf.plot_ethogram(video)": 2,
        "_, ax = plt.subplots(); mf.plot_ethogram(videos[0], ax=ax)": 1,
        "for ax in plt.subplots(2)[1]: mf.plot_ethogram(videos[0], ax=ax)": 1,
        "plt.plot([1, 2]); mf.plot_ethogram(videos[0])": 2,
        "from mouse_feats.core.plotting import offscreen": 0,
        "with offscreen(): mf.plot_ethogram(videos[0])": 0,
    }.items():
        assert pictures(cell) == expected, cell


def test_the_first_plot_appears_without_being_the_result(pictures):
    bare = "from matplotlib.figure import Figure; mf.plot_ethogram(videos[0], ax=Figure().gca())"
    assert pictures(bare) == 1
    assert pictures("import sys; assert 'matplotlib.pyplot' not in sys.modules") == 0
    assert pictures("figure = mf.plot_ethogram(videos[0])") == 1


def test_each_plot_of_a_report_appears_once_and_a_report_shows_none(pictures, tmp_path):
    pictures("""
        from mouse_feats.review import errors, groups, measures, plots
        from mouse_feats.review.study import load_study
        bouts = videos.bouts().assign(confidence=0.9)
        study = load_study(videos, bouts)
    """)
    for call in (
        "plot_animals(measures.animal_table(study))",
        "plot_effects(groups.compare_groups(study, 'condition'))",
        "plot_scores(study.scores.table)",
        "plot_time_course(measures.animal_table(study, 10), 'sniff')",
        "plot_pairs(measures.pair_table(study), 'sniff')",
        "plot_confusions(errors.confusion_table(study))",
    ):
        assert pictures(f"plots.{call}") == pictures(f"figure = plots.{call}") == 1, call
    assert pictures(f"mf.report(videos, bouts, {str(tmp_path / 'report.html')!r})") == 0


def bars(figure, kind):
    paths = [p for c in figure.axes[0].collections if c.get_label() == kind for p in c.get_paths()]
    return sorted((path.get_extents().x0, path.get_extents().x1) for path in paths)


def test_the_ethogram_runs_on_the_films_clock(tmp_path):
    recording = simulate_recording(seconds=10, fps=30, labeled=["sniff"])
    frames = np.arange(300)
    times = (frames + 60 * (frames >= 100)) / 30  # two seconds were dropped
    bout = dict(agent_id=1, target_id=2, action="sniff", start_frame=150, stop_frame=180)
    recording = dataclasses.replace(recording, times=times, bouts=pd.DataFrame([bout]))
    figure = plot_ethogram(write_dataset(tmp_path, [recording])[0])
    np.testing.assert_allclose(bars(figure, "_labelled"), [(7, 8)])
    assert figure.axes[0].get_xlim() == pytest.approx((0, 12))


@pytest.mark.parametrize("known_by", ["tracks", "name"])
def test_the_ethogram_finds_its_video_under_another_id(videos, known_by):
    order = {1: videos[1], 2: videos[0]}
    bouts = pd.concat([v.bouts().assign(video_id=k, confidence=1.0) for k, v in order.items()])
    if known_by == "name":
        bouts["video_name"] = [order[k].name for k in bouts["video_id"]]
    else:
        searched = [Searched(video_id=k, identity=v.identity) for k, v in order.items()]
        attach_provenance(bouts, Provenance(methods="", thresholds={}, videos=searched))
        with pytest.raises(DataError, match="not predicted on video day3"):
            plot_ethogram(videos[2], bouts)
    for video in order.values():
        figure = plot_ethogram(video, bouts)
        assert bars(figure, "_predicted") == bars(figure, "_labelled") != []
