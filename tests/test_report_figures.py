"""Rules beside a model, transitions, maps, facts in tables, and figures as files."""

import itertools
import re
import warnings
from collections import Counter
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_report import ATTACK, BACK, dataset, predicted, table

import mouse_feats as mf
from mouse_feats.cli import main
from mouse_feats.core import plotting
from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.data.facts import short_names
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording, write_dataset
from mouse_feats.review.tidy import movement_table, with_facts

pytestmark = pytest.mark.filterwarnings("ignore::mouse_feats.core.errors.DataWarning")
APPROACH = "mouse1,mouse2,approach"
LONG = "2024-03-14_cohort{}_resident_intruder_cage{}_topview"


def walkers(root, ids=(1, 2, 3, 4)):
    """In video k, mouse 1 walks k + 4 cm/s towards a still mouse 2, which is lost from 4 to 7 s."""
    recordings = []
    for video_id, k in zip(ids, (1, 2, 3, 4), strict=False):
        xy = np.zeros((100, 2, 1, 2), np.float32)
        xy[:, 0, 0, 0], xy[:, 1, 0] = np.arange(100) * (k + 4), (100 * (k + 4), k)
        xy[40:70, 1] = np.nan
        row = {"lab_id": "A", "video_id": video_id, "video_name": LONG.format(2, k)}
        row |= {"frames_per_second": 10, "pix_per_cm_approx": 10, "behaviors_labeled": [APPROACH]}
        row |= {"genotype": "WT" if k < 3 else "欠損", "mouse1_sex": "f", "mouse2_sex": "m"}
        labels = table((video_id, APPROACH, 10, 20))
        tracks = Tracks(xy, (1, 2), ("body_center",))
        recordings.append(Recording(row | {"group": "mine"}, tracks, labels))
    return write_dataset(root, recordings, "test")


@pytest.fixture
def both(tmp_path):
    videos = walkers(tmp_path / "d")
    rows = table(*((k, APPROACH, 10, 20) for k in range(1, 5)), trained_on=False, confidence=0.9)
    return videos, predicted(rows, videos), mf.measure(videos, tmp_path / "m")


@pytest.mark.parametrize("way", ["list", "folder", "file", "concatenated"])
def test_each_source_keeps_its_watched_time_and_only_the_model_is_scored(both, tmp_path, way):
    videos, bouts, measured = both
    others = {"list": measured.bouts, "folder": tmp_path / "m", "file": tmp_path / "m/bouts.csv"}
    given = [others[way], bouts] if way in others else pd.concat([bouts, measured.bouts])
    study = mf.load_study(videos, given)
    rows = with_facts(study, mf.animal_table(study)).query("video_id == 1")
    rows = rows.set_index(["animal", "action"])[["observed_s", "source", "sex", "fact_group"]]
    assert rows.loc["mouse1", "approach"].tolist() == [10, "model", "f", "mine"]
    assert rows.loc["mouse2", "immobility"].tolist() == [7, "rule", "m", "mine"]
    assert rows.loc["mouse1+mouse2", "proximity"].tolist() == [7, "rule", "f + m", "mine"]
    assert rows.loc["mouse1", "approach (rule)"]["source"] == "rule"
    assert study.scores.mean_f1 == 1
    assert any("lost their record" in doubt for doubt in study.doubts) == (way == "concatenated")


def test_actions_choose_among_both_sources_and_rules_alone_are_not_scored(both):
    videos, bouts, measured = both
    for actions in (["approach"], ["approach (rule)"], ["approach", "immobility"]):
        assert mf.load_study(videos, [bouts, measured], actions=actions).actions == actions
    assert mf.load_study(videos, measured).scores is None
    with pytest.raises(DataError, match="not 2 and 0"):
        mf.load_study(videos, [bouts, bouts])


def test_movement_follows_its_video_to_another_number(both, tmp_path):
    study = mf.load_study(walkers(tmp_path / "other", (4, 3, 2, 1)), tmp_path / "m")
    rows = movement_table(study, tmp_path / "m/animals.csv").query("animal == 'mouse1'")
    speeds = rows.sort_values("video_id")["mean_speed_cm_s"]
    np.testing.assert_allclose(speeds, [8, 7, 6, 5], rtol=0.01)


def test_the_command_compares_movement_and_writes_figures_with_real_text(both, tmp_path):
    videos, bouts, _ = both
    bouts.to_csv(tmp_path / "b.csv", index=False)
    files, settings = (
        [tmp_path / name for name in ("d", "b.csv", "m/bouts.csv")],
        {**matplotlib.rcParams},
    )
    assert not main(["report", *map(str, files), f"--out={tmp_path}/r.html", "--compare=genotype"])
    assert {**matplotlib.rcParams} == settings
    groups = pd.read_csv(tmp_path / "r_tables/groups.csv").set_index("measure")
    assert groups.loc["mean_speed_cm_s", "difference"] == pytest.approx(1, rel=0.02)
    for name in ("animals", "bins", "units", "pairs", "videos", "movement"):
        assert "genotype" in pd.read_csv(tmp_path / f"r_tables/{name}.csv")
    texts = {}
    for path in (folder := tmp_path / "r_figures").glob("*.svg"):
        root = ElementTree.parse(path).getroot()
        assert float(root.get("width").removesuffix("pt")) <= 7 * 72
        own = [*root.iterfind(".//{*}text")]
        assert min(float(re.search(r"([\d.]+)px", text.get("style"))[1]) for text in own) >= 8
        texts[path.stem] = "".join(text.text for text in own)
        pdf = path.with_suffix(".pdf").read_bytes()
        assert b"/FontFile2" in pdf
        assert b"/Type3" not in pdf
    assert "欠損" in texts["time_by_group"]
    assert LONG.format(2, 3) in texts["tracks"]

    (folder / "mine.svg").write_text("mine")
    mf.report(videos, bouts, tmp_path / "r.html", measures=tmp_path / "m", actions=["immobility"])
    assert (folder / "mine.svg").exists()
    assert not [*folder.glob("*group*")]
    (folder / "effect_sizes.pdf").write_text("mine")
    with pytest.raises(DataError, match="that no report wrote"):
        mf.report(videos, bouts, tmp_path / "r.html", compare="genotype")


def test_japanese_shows_or_a_warning_names_the_font(monkeypatch):
    rows = pd.DataFrame({"action": ["嗅ぐ"], "percent_time": [1.0]})
    if plotting._font_for("嗅"):
        with warnings.catch_warnings(action="error"):  # matplotlib warns of each missing glyph
            mf.plot_action(rows, "嗅ぐ").draw_without_rendering()
    monkeypatch.setattr(plotting, "_font_for", lambda letter: None)
    with pytest.warns(DataWarning, match="Noto Sans CJK"):
        mf.plot_action(rows, "嗅ぐ")


@given(st.sets(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=2, max_size=5))
def test_long_names_keep_the_parts_that_differ(numbers):
    short = short_names(LONG.format(*two) for two in numbers)
    assert len({*short}) == len(numbers)
    assert max(map(len, short)) < 30


def test_transitions_by_counting_and_never_across_unscored_time(tmp_path):
    names = [f"mouse1,mouse2,{action}" for action in "abc"]
    order = np.random.default_rng(0).integers(0, 3, 20)
    labels = table(*((1, names[a], 5 * k, 5 * k + 3) for k, a in enumerate(order) if k != 10))
    row = {"labels": labels, "behaviors_labeled": names, "scored_frames": [[0, 50], [55, 100]]}
    study = mf.load_study(dataset(tmp_path, row), labels)
    found = mf.transition_table(study, 4000).set_index(["from_action", "to_action"])
    halves = [["abc"[a] for a in half] for half in (order[:10], order[11:])]
    counts = Counter(two for half in halves for two in itertools.pairwise(half))
    each = Counter(halves[0] + halves[1])
    for (a, b), own in found.iterrows():
        assert own["count"] == counts[a, b]
        expected = 17 * each[a] * (each[b] - (a == b)) / (19 * 18)
        assert own["shuffled_mean"] == pytest.approx(expected, abs=0.08)
    pd.testing.assert_frame_equal(mf.transition_table(study), mf.transition_table(study))


def test_bouts_that_start_together_do_not_follow_each_other(tmp_path):
    bite, flee = "mouse1,mouse2,bite", "mouse1,mouse2,flee"
    bouts = table((1, ATTACK, 0, 50), (1, bite, 0, 5), (1, flee, 20, 30), (1, BACK, 10, 15))
    found = mf.transition_table(mf.load_study(dataset(tmp_path, {}), bouts)).query("count > 0")
    assert found[["from_action", "to_action"]].to_numpy().tolist() == [
        ["attack", "flee"],
        ["bite", "flee"],
    ]


def test_occupancy_is_by_group_in_centimetres_and_inside_the_trial(tmp_path):
    xy = np.zeros((100, 1, 1, 2), np.float32)
    xy[50:], xy[80:] = 100, 300
    rows = [{"xy": xy, "dose": 0}, {"xy": xy, "dose": 1, "trial_start_s": 5}]
    videos = dataset(tmp_path, *rows, pix_per_cm_approx=10, behaviors_labeled=["mouse1,self,rear"])
    whole, late = mf.occupancy_maps(mf.load_study(videos, table()), "dose")
    assert whole.unit == "cm"
    assert whole.x[-2] <= 30 < whole.x[-1]
    assert whole.percent[whole.percent > 0].tolist() == [50, 30, 20]
    assert late.percent[late.percent > 0].tolist() == [60, 40]


@pytest.mark.parametrize("cache", [".", "a file/within"])
def test_a_pdf_embeds_its_letters_whether_or_not_the_small_font_is_kept(
    tmp_path, monkeypatch, cache
):
    (tmp_path / "a file").touch()
    monkeypatch.setattr(plotting, "get_cachedir", lambda: tmp_path / cache)
    monkeypatch.setattr(plotting, "_latin_font", plotting._latin_font.__wrapped__)
    ax = plotting.new_axes(2, 1)
    ax.set(title="Müller", xlabel="Δ → Ж")
    with matplotlib.rc_context({"pdf.compression": 0}), warnings.catch_warnings():
        warnings.simplefilter("error")
        drawn = plotting.figure_file(ax.figure, "pdf")
    assert b"/FontFile2" in drawn
    assert b"LastResort" not in drawn
    assert len([*tmp_path.glob("*.ttf")]) == (cache == ".")
    assert ax.title.get_fontproperties().get_file() is None


@pytest.mark.parametrize("groups", [["WT, male", "KO, female"], ["vehicle", "3 mg", "10 mg"]])
def test_a_figure_shows_the_control_first(groups):
    rows = pd.DataFrame({"group": groups[::-1], "percent_time": range(len(groups))})
    (ax,) = mf.plot_action(rows.assign(action="rear"), "rear").axes
    assert [label.get_text() for label in ax.get_xticklabels()] == groups
    dots = [line.get_ydata()[0] for line in ax.lines if line.get_label() == "_animals"]
    assert dots == [*range(len(groups))][::-1]
