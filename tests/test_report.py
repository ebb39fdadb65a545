"""The report's tables against cases worked on paper and frame-by-frame counts, and its files."""

import base64
import csv
import hashlib
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from mouse_feats.cli import main
from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.data.bouts import BOUT_COLUMNS
from mouse_feats.data.identity import identify
from mouse_feats.data.provenance import Provenance, Searched, attach_provenance
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording, write_dataset
from mouse_feats.review import measures
from mouse_feats.review import report as reporting
from mouse_feats.review.effects import effect_size
from mouse_feats.review.errors import confusion_table, disagreement_table, uncertain_table
from mouse_feats.review.groups import compare_groups, unit_table
from mouse_feats.review.measures import animal_table, pair_table
from mouse_feats.review.plots import plot_time_course
from mouse_feats.review.report import report
from mouse_feats.review.study import load_study

OLD = Path(__file__).parent / "released/0.1.0"
pytestmark = pytest.mark.filterwarnings("ignore::mouse_feats.core.errors.DataWarning")
ATTACK, BACK, HUDDLE = "mouse1,mouse2,attack", "mouse2,mouse1,attack", "mouse1,mouse2,huddle"


def table(*rows, **columns):
    """Bouts from rows such as (1, ATTACK, 0, 10)."""
    cells = [(video, *what.split(",", 2), start, stop) for video, what, start, stop in rows]
    return pd.DataFrame(cells, columns=BOUT_COLUMNS).assign(**columns)


def dataset(root, *rows, mice=2, **facts):
    """Videos 1, 2, ... of 100 frames at 10 fps. A row may hold `labels`, `xy`, `times`."""
    usual = {"lab_id": "A", "frames_per_second": 10, "behaviors_labeled": [ATTACK], **facts}
    recordings = []
    for k, row in enumerate(map(dict, rows), 1):
        xy, labels = row.pop("xy", np.zeros((100, mice, 1, 2), np.float32)), row.pop("labels", None)
        tracks = Tracks(xy, tuple(range(1, xy.shape[1] + 1)), ("nose",))
        times = row.pop("times", None)
        recordings.append(Recording({**usual, "video_id": k, **row}, tracks, labels, times=times))
    return write_dataset(root, recordings, "test")


def predicted(bouts, searched, **model):
    """`bouts`, as if a model had found them in the videos `searched`."""
    usual = {"methods": "A model.", "thresholds": dict.fromkeys(bouts["action"], 0.5)}
    attach_provenance(
        bouts, Provenance(**usual | {"videos": [*map(Searched.of, searched)]} | model)
    )
    return bouts


def cells(frame, *columns):
    return frame[list(columns)].to_numpy().tolist()


def test_what_was_not_asked_is_not_a_zero(tmp_path):
    alone = np.zeros((100, 1, 1, 2), np.float32)
    videos = dataset(tmp_path, {}, {"behaviors_labeled": [BACK]}, {"xy": alone})
    with pytest.warns(DataWarning, match="Untracked animals .*: 3"):
        animals = animal_table(load_study(videos, table((1, ATTACK, 20, 30))))
    assert cells(animals, "video_id", "animal", "total_s", "latency_s", "censored") == [
        [1, "mouse1", 1, 2, False],
        [2, "mouse2", 0, 10, True],
    ]
    assert np.isnan(animals["mean_length_s"][1])


def test_an_action_that_the_model_never_learnt_is_not_a_zero(tmp_path):
    videos = dataset(tmp_path, {}, behaviors_labeled=[ATTACK, HUDDLE, "mouse1,self,rear"])
    bouts = table((1, ATTACK, 0, 5))
    with pytest.warns(DataWarning, match="no bout in any video.*: huddle, rear"):
        assert load_study(videos, bouts).actions == ["attack", "huddle", "rear"]
    with pytest.warns(DataWarning, match="nothing says that the model knows.*: huddle, rear"):
        assert load_study(videos, bouts.assign(trained_on=False)).actions == ["attack"]
    predicted(bouts, videos, thresholds={"attack": 0.5, "rear": 0.5})
    with pytest.warns(DataWarning, match="never learnt them: huddle"):
        assert load_study(videos, bouts).actions == ["attack", "rear"]


def test_an_action_that_the_model_failed_to_learn_is_in_no_table(tmp_path):
    rows = [{"dose": k % 2, "labels": table((0, HUDDLE, 0, 9))} for k in range(4)]
    videos = dataset(tmp_path, *rows, behaviors_labeled=[ATTACK, HUDDLE])
    bouts = table((1, ATTACK, 0, 5), (2, HUDDLE, 0, 99), confidence=[0.9, 0.003])
    model = {"thresholds": {"attack": 0.5, "huddle": 0}, "unlearnt": {"huddle": "its F1 was 0"}}
    with pytest.warns(DataWarning, match="failed to learn 'huddle'.*its F1 was 0"):
        made = report(
            videos, predicted(bouts, videos, **model), tmp_path / "r.html", compare="dose"
        )
    assert not any("huddle" in path.read_text() for path in made.folder.glob("*.csv"))
    assert "its F1 was 0" in made.page.read_text("utf-8")
    assert "failed to learn (huddle)" in made.methods


def test_only_what_was_looked_for_in_a_video_is_a_zero(tmp_path):
    videos = dataset(tmp_path, {}, {}, behaviors_labeled=[ATTACK, BACK])
    asked = [(1, 2, "attack")], [(1, 2, "attack"), (2, 1, "attack")]
    searched = [Searched.of(v, behaviors=own) for v, own in zip(videos, asked, strict=True)]
    bouts = predicted(table((1, ATTACK, 0, 5)), [], videos=searched)
    with pytest.warns(DataWarning, match=f"did not look for them: {BACK}"):
        animals = animal_table(load_study(videos, bouts))
    assert cells(animals, "video_id", "animal") == [[1, "mouse1"], [2, "mouse1"], [2, "mouse2"]]


@pytest.mark.parametrize("named", ["huddle", "all"])
def test_videos_that_list_nothing_share_what_was_found(tmp_path, named):
    videos = dataset(tmp_path, {}, {}, behaviors_labeled=[])
    study = load_study(videos, table((1, "mouse2,mouse1,huddle", 0, 5)), undirected=[named])
    assert cells(animal_table(study), "video_id", "animal", "total_s") == [
        [1, "mouse1+mouse2", 0.5],
        [2, "mouse1+mouse2", 0],
    ]


def test_videos_that_list_nothing_were_asked_what_the_model_learnt(tmp_path):
    videos = dataset(tmp_path, {}, behaviors_labeled=[])
    model = {"thresholds": {"huddle": 0.5, "rear": 0.5}, "undirected": ["huddle"]}
    model["behaviors"] = [(1, 2, "huddle"), (2, 2, "rear"), (3, 3, "rear")]
    study = load_study(videos, predicted(table((1, HUDDLE, 0, 5)), videos, **model))
    assert cells(animal_table(study), "animal", "bouts") == [["mouse1+mouse2", 1], ["mouse2", 0]]


def test_two_targets_at_once_are_two_bouts_and_one_time(tmp_path):
    other = "mouse1,mouse3,attack"
    videos = dataset(tmp_path, {}, mice=3, behaviors_labeled=[ATTACK, other])
    study = load_study(videos, table((1, ATTACK, 10, 30), (1, other, 20, 60)))
    assert cells(animal_table(study), "total_s", "bouts", "mean_length_s") == [[5, 2, 3]]
    assert cells(pair_table(study), "target_id", "total_s") == [["mouse2", 2], ["mouse3", 4]]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    facts = {"behaviors_labeled": [ATTACK, BACK, HUDDLE], "undirected_actions": ["huddle"]}
    labels = table((1, ATTACK, 5, 40), (1, HUDDLE, 30, 60), (1, BACK, 70, 95))
    row = {"trial_start_s": 1.3, "trial_stop_s": 9, "scored_frames": [[10, 80]], "labels": labels}
    return dataset(tmp_path_factory.mktemp("windowed"), row, **facts)


kinds = st.sampled_from([ATTACK, BACK, HUDDLE, "mouse2,mouse1,huddle"])
bout_rows = st.lists(
    st.tuples(kinds, st.integers(0, 99), st.integers(0, 30)).map(
        lambda b: (1, b[0], b[1], min(b[1] + b[2], 100))
    ),
    max_size=8,
)


def frames(rows, what):
    on = np.zeros(100, bool)
    for _, kind, start, stop in rows:
        on[start:stop] |= kind == what or ("huddle" in kind and "huddle" in what)
    return on


@given(bout_rows, st.sampled_from([3, 11, 25, 77]))
def test_bins_match_a_count_of_frames(windowed, rows, width):
    bins = animal_table(load_study(windowed, table(*rows)), width / 10)
    for animal, what in (("mouse1", ATTACK), ("mouse2", BACK), ("mouse1+mouse2", HUDDLE)):
        on = frames(rows, what)[13:90]
        onset = on & ~np.r_[False, on[:-1]]
        expected = []
        for k in range(0, 77, width):
            starts = k + np.flatnonzero(onset[k : k + width])
            lengths = [np.r_[on[s:], False].argmin() / 10 for s in starts]
            wait = starts[0] - k if lengths else len(on[k : k + width])
            mean = np.mean(lengths) if lengths else np.nan
            expected.append([on[k : k + width].sum() / 10, len(starts), mean, wait / 10])
        own = bins[bins["animal"] == animal]
        assert_allclose(cells(own, "total_s", "bouts", "mean_length_s", "latency_s"), expected)


@given(bout_rows)
def test_confusions_and_disagreements_add_up_to_the_frames(windowed, rows):
    study = load_study(windowed, table(*rows, confidence=1))
    confusions, worst = confusion_table(study), disagreement_table(study, 100)
    labels = [(1, ATTACK, 5, 40), (1, HUDDLE, 30, 60), (1, BACK, 70, 95)]
    for action, whats in (("attack", [ATTACK, BACK]), ("huddle", [HUDDLE])):
        true, said = (np.array([frames(r, w)[10:80] for w in whats]) for r in (labels, rows))
        own = confusions[confusions["labelled"] == action]
        assert_allclose(own["seconds"].sum(), true.sum() / 10)
        assert_allclose(
            own.query("predicted == labelled")["seconds"].sum(), (true & said).sum() / 10
        )
        for kind, wrong in (("missed", true & ~said), ("false alarm", said & ~true)):
            errors = worst[(worst["action"] == action) & (worst["kind"] == kind)]
            assert_allclose(float(errors["seconds"].sum()), wrong.sum() / 10)
    assert worst["seconds"].is_monotonic_decreasing


def test_stretches_keep_to_the_unscored_part_of_the_trial(windowed):
    rows = (1, ATTACK, 0, 8), (1, ATTACK, 40, 50), (1, BACK, 82, 86), (1, ATTACK, 93, 99)
    study = load_study(windowed, table(*rows, confidence=[0.5, 0.5, 0.75, 0.5]))
    assert cells(uncertain_table(study), "start_frame", "stop_frame", "doubt") == [[80, 90, 0.25]]


def test_an_animal_in_several_videos_is_one_unit(tmp_path):
    """Control: 20% (in two trials of 10 and 5 s), 10% and 30%. Drug: 40%, 50% and 60%."""
    animals = [(7, "wt"), (7, "wt"), (8, "wt"), (None, "wt"), (1, "drug"), (2, "drug"), (3, "drug")]
    rows = [{"mouse1_id": id_, "mouse1_condition": group} for id_, group in animals]
    rows[1]["trial_stop_s"] = 5
    rows[6]["xy"] = np.where(np.arange(100)[:, None, None, None] < 70, np.zeros((2, 1, 2)), np.nan)
    bouts = table(*((k, ATTACK, 0, n) for k, n in enumerate([30, 0, 10, 30, 40, 50, 60], 1)))
    study = load_study(dataset(tmp_path, *rows), bouts)

    (seven,) = unit_table(study, "condition").query("videos == 2").to_dict("records")
    assert (seven["percent_time"], seven["bouts_per_min"], seven["mean_length_s"]) == (20, 4, 3)
    assert (seven["latency_s"], seven["censored"]) == (2.5, 1)
    effect = compare_groups(study, "condition").iloc[0]
    assert (effect["group"], effect["n"], effect["reference_n"]) == ("drug", 3, 3)
    names = ["difference", "difference_low", "hedges_g", "coverage", "reference_coverage"]
    low = 30 - 2.7764 * 10 * (2 / 3) ** 0.5
    assert_allclose(effect[names].tolist(), [30, low, 2.4, 0.9, 1], 1e-4)
    assert compare_groups(study, "mouse1_condition", "drug")["difference"][0] == -30


def attacks(root, rows, mice=2):
    """A study of `rows`, in which each animal attacks for a random time."""
    videos = dataset(root, *rows, behaviors_labeled=[ATTACK, BACK][:mice])
    rng, each = np.random.default_rng(0), range(1, len(rows) + 1)
    bouts = [(k, b, 5, rng.integers(9, 99)) for k in each for b in [ATTACK, BACK][:mice]]
    return videos, table(*bouts)


@pytest.mark.parametrize(
    ("facts", "mice", "expected"),
    [
        (lambda k: {}, 1, ["Welch's t test", "animal", 8, 4]),
        (lambda k: {}, 2, ["mixed model", "video", 8, 8]),
        (lambda k: {"mouse1_id": 1, "mouse2_id": 2}, 2, ["mixed model", "video", 8, 8]),
        (lambda k: {"Cage ID": k // 2}, 2, ["mixed model", "cage", 4, 8]),
        (lambda k: {"mouse1_cage": k // 2}, 1, ["mixed model", "cage", 4, 4]),
        (lambda k: {"mouse1_id": 7 + k % 4}, 1, ["paired t test", "animal", 4, 4]),
        (lambda k: {"mouse1_ear_tag": f"L{k % 4}"}, 1, ["paired t test", "animal", 4, 4]),
        (lambda k: {"subject": f"s{k // 2}"}, 1, ["mixed model", "linked set", 4, 4]),
    ],
)
def test_the_unit_is_found_in_the_facts(tmp_path, facts, mice, expected):
    study = load_study(*attacks(tmp_path, [{"dose": k // 4, **facts(k)} for k in range(8)], mice))
    assert cells(compare_groups(study, "dose"), "test", "unit", "units", "n")[0] == expected


def test_two_factors_and_named_cages_from_the_shell(tmp_path):
    rows = [
        {"box": k // 2, "drug": ("treated", "untreated")[k // 8], "sex": "fm"[k // 4 % 2]}
        for k in range(16)
    ]
    videos, bouts = attacks(tmp_path / "data", [{**row, "sex,drug": row["sex"]} for row in rows])
    bouts.to_csv(tmp_path / "bouts.csv", index=False)
    paths = [str(tmp_path / name) for name in ("data", "bouts.csv", "r.html")]
    flags = ["--compare", "drug,sex", "--cage", "box", "--reference", "m"]
    assert main(["report", *paths[:2], "--out", paths[2], *flags]) == 0
    effects = pd.read_csv(tmp_path / "r_tables/groups.csv")
    assert cells(effects, "reference", "df")[:2] == [["untreated", 4], ["m", 4]]
    page = (tmp_path / "r.html").read_text("utf-8")
    assert page.count("the independent unit was the cage: 8 units") == 2  # and in the methods
    assert "none: the values do not vary" in page
    assert set(compare_groups(load_study(videos, bouts), "sex,drug")["term"]) == {"sex,drug"}


def test_pairs_and_per_mouse_columns(tmp_path):
    rows = [{"mouse1_sex": a, "mouse2_sex": b} for a, b in ("mm", "mf", "fm")]
    facts = {"behaviors_labeled": [ATTACK, BACK, HUDDLE], "undirected_actions": ["huddle"]}
    study = load_study(dataset(tmp_path, *rows, **facts), table())
    counts = unit_table(study, "sex").groupby(["action", "group"]).size().to_dict()
    assert counts == {
        ("attack", "f"): 2,
        ("attack", "m"): 4,
        ("huddle", "f + m"): 2,
        ("huddle", "m"): 1,
    }
    assert len(unit_table(study, "mouse2_sex").query("action == 'attack'")) == 3


def moving(seed, frames=100):
    return np.random.default_rng(seed).uniform(0, 99, (frames, 2, 1, 2)).astype(np.float32)


def test_bias_comes_only_from_what_the_model_never_saw_and_counts_once(tmp_path):
    labels = table((0, ATTACK, 0, 20))
    rows = [{"dose": d, "labels": labels, "xy": moving(k)} for k, d in enumerate((0, 0, 5))]
    videos = dataset(tmp_path, *rows)
    bouts = table((1, ATTACK, 0, 30), (2, ATTACK, 0, 90), (3, ATTACK, 0, 10))
    bouts = bouts.assign(trained_on=[False, True, False], out_of_fold=[False, False, True])
    names = "reference_bias", "reference_bias_videos", "bias", "bias_videos"

    def bias():
        return cells(compare_groups(load_study(videos, bouts), "dose"), *names)[0]

    assert bias() == [0.5, 1, -0.5, 1]

    # The run's video 7 is the study's third. Its videos 1 and 9 are not at hand, whatever the ids.
    count = {"lab_id": "A", "action": "attack", "true_seconds": 2}
    counts = [{**count, "video_id": k, "predicted_seconds": s} for k, s in ((7, 1), (9, 4), (1, 8))]
    tracks = {k: Tracks(moving(seed), (1, 2), ("nose",)) for k, seed in ((7, 2), (9, 9), (1, 8))}
    predicted(bouts, videos, counts=counts, counted={k: identify(t) for k, t in tracks.items()})
    assert bias() == [0.5, 1, -0.5, 1]

    row = {"lab_id": "A", "video_id": 40, "frames_per_second": 10, "dose": 5}
    write_dataset(tmp_path, [Recording(row, tracks[9])], "pilot")
    assert bias() == [0.5, 1, 0.25, 2]


def test_labels_count_only_the_time_that_was_scored_and_are_not_scored(tmp_path):
    """Of ten seconds, 2 to 4 and 7 to 9 were scored. The attack is from 7.5 to 8.5."""
    row = {"scored_frames": [[20, 40], [70, 90]], "labels": table((0, ATTACK, 75, 85))}
    videos = dataset(tmp_path, row, {}, {"labels": table()}, behaviors_labeled=[ATTACK, BACK])
    with pytest.warns(DataWarning, match="nobody labelled them: videos 2") as caught:
        made = report(videos, videos.bouts(), tmp_path / "r.html", bin_seconds=2)
    assert len(caught) == 1
    measured = "video_id", "observed_s", "percent_time", "latency_s", "censored"
    assert cells(made.tables["animals"], *measured) == [
        [1, 4, 25, 2.5, False],
        [1, 4, 0, 4, True],
        *[[3, 10, 0, 10, True]] * 2,
    ]
    bins = made.tables["bins"].query("video_id == 1 and animal == 'mouse1'")
    assert cells(bins, "bin_start_s", "observed_s", "percent_time") == [
        [2, 2, 0],
        [6, 1, 50],
        [8, 1, 50],
    ]
    assert made.tables["videos"]["observed_s"].tolist() == [4, 10]
    assert "scores" not in made.tables
    assert "F1" not in made.methods + made.page.read_text("utf-8").split("<img")[0]
    line = plot_time_course(bins, "attack").axes[0].lines[0]
    assert_allclose(line.get_ydata(), [0, np.nan, 50, 50])


def test_a_model_watches_a_pair_only_while_both_are_there(tmp_path):
    """The partner comes at 20 s, is lost from 30 to 41, is away from 60 to 80, and leaves at 90."""
    xy, rear = moving(0, 1000), "mouse1,self,rear"
    xy[:3] = xy[-4:] = np.nan
    xy[:200, 1] = xy[300:410, 1] = xy[600:800, 1] = xy[900:, 1] = np.nan
    videos = dataset(tmp_path, {"xy": xy}, behaviors_labeled=[ATTACK, BACK, rear])
    bouts = predicted(table((1, ATTACK, 10, 20), (1, ATTACK, 320, 420), (1, rear, 50, 60)), videos)
    with pytest.warns(DataWarning, match="not watched are left out"):
        made = report(videos, bouts, tmp_path / "r.html", bin_seconds=20)
    assert cells(made.tables["animals"], "observed_s", "percent_time", "bouts", "latency_s") == [
        [50, 20, 1, 12],
        [100, 1, 1, 5],
        [50, 0, 0, 50],
    ]
    bins = made.tables["bins"].query("animal == 'mouse2'")
    assert cells(bins, "bin_start_s", "observed_s") == [[20, 20], [40, 20], [80, 10]]
    assert "an animal was absent, in 1 video" in made.methods
    assert page_data(made.page)["videos"][0]["rows"][0][2]["absent"] == [
        0,
        20e3,
        40e3,
        20e3,
        10e3,
        10e3,
    ]


def test_an_animal_is_absent_while_its_points_are_below_the_models_cut_off(tmp_path):
    sure = np.ones((100, 2, 1), np.float32)
    sure[:40, 1] = 0.2
    row = {"lab_id": "A", "video_id": 1, "frames_per_second": 10, "behaviors_labeled": [ATTACK]}
    videos = write_dataset(tmp_path, [Recording(row, Tracks(moving(0), (1, 2), ("nose",), sure))])
    bouts = predicted(table((1, ATTACK, 50, 80)), videos, importing={"min_confidence": 0.5})
    assert cells(animal_table(load_study(videos, bouts)), "observed_s", "latency_s") == [[6, 1]]


def test_seconds_are_the_films(tmp_path):
    """Ten frames a second for 5 s, and then five. Frames 55 to 60 are from 6 to 7 s."""
    times = np.r_[np.arange(50) / 10, 5 + np.arange(50) / 5]
    row = {"times": times, "trial_start_s": 4, "trial_stop_s": 12}
    videos = dataset(tmp_path, {**row, "labels": table((0, ATTACK, 55, 70))}, row)
    bouts = table((1, ATTACK, 55, 60), (2, ATTACK, 65, 66), confidence=0.5)
    made = report(videos, bouts, tmp_path / "r.html", bin_seconds=2.5)
    tables = made.tables
    assert cells(tables["animals"], "observed_s", "total_s", "latency_s")[0] == [8, 1, 2]
    assert tables["bins"]["total_s"].tolist()[:4] == [0.5, 0.5, 0, 0]
    assert_allclose(cells(tables["disagreements"], "start_s", "stop_s", "seconds"), [[7, 9, 2]])
    assert_allclose(tables["confusions"]["seconds"], [2, 1])
    assert page_data(made.page)["videos"][0]["rows"][0][2]["bout"] == [6000, 1000]
    stretch = uncertain_table(load_study(videos, bouts), seconds=2)
    assert cells(stretch, "start_frame", "stop_frame") == [[60, 70]]


def test_a_genotype_shows_unchanged(tmp_path):
    videos = dataset(tmp_path / "data", *({"genotype": text} for text in ("-/-", "+/+", "+/-")))
    made = report(videos.root, table((1, ATTACK, 0, 5)), tmp_path / "r.html", compare="genotype")
    assert cells(made.tables["groups"], "group", "reference")[:2] == [
        ["+/-", "+/+"],
        ["-/-", "+/+"],
    ]
    assert "against +/+, with" in made.page.read_text("utf-8")
    assert "<td>-/-</td>" in made.page.read_text("utf-8")


def test_only_the_pages_own_script_may_run(tmp_path):
    made = report(OLD / "data", OLD / "bouts.csv", tmp_path / "r.html")
    page = made.page.read_bytes()
    (script,) = re.findall(rb'<script type="module">(.*?)</script>', page, re.DOTALL)
    assert b"script-src 'sha256-%s'" % base64.b64encode(hashlib.sha256(script).digest()) in page


@pytest.mark.parametrize("shared", [0, 6])
def test_intervals_are_scipys(shared):
    a, b = np.random.default_rng(0).normal([[1], [0]], [[3], [1]], (2, 6))
    effect = effect_size(pd.Series(a), pd.Series(b, np.arange(6) + 6 - shared))
    test = stats.ttest_rel(a, b) if shared else stats.ttest_ind(a, b, equal_var=False)
    assert_allclose(effect[1:3], test.confidence_interval(), 1e-4)


@pytest.mark.parametrize("shared", [0, 4, 8])
def test_intervals_hold_the_truth_about_95_times_in_100(shared):
    rng, held = np.random.default_rng(1), []
    for _ in range(400):
        animals = rng.normal(0, 0.5**0.5, 16)
        ids = np.arange(8), np.arange(8) + 8 - shared
        a, b = (pd.Series(animals[own] + rng.normal(0, 0.5**0.5, 8), own) for own in ids)
        e = effect_size(a + 1, b)
        held.append(
            [e.difference_low < 1 < e.difference_high, e.hedges_g_low < 1 < e.hedges_g_high]
        )
    assert_allclose(np.mean(held, 0), 0.95, atol=0.035)


def test_a_comparison_measures_no_animal_again(tmp_path, monkeypatch):
    videos = dataset(tmp_path, *({"dose": k % 2} for k in range(4)))
    bouts = table(*((k, ATTACK, 0, 10 * k) for k in range(1, 5)))
    study = load_study(videos, bouts)
    expected = {"units": unit_table(study, "dose"), "groups": compare_groups(study, "dose")}
    calls, edges = [], measures._edges
    monkeypatch.setattr(measures, "_edges", lambda *given: calls.append(given) or edges(*given))
    made = report(videos, bouts, tmp_path / "report.html", compare="dose")
    assert len(calls) == 2 * len(videos)  # over the trial, and in bins
    for name, frame in expected.items():
        pd.testing.assert_frame_equal(made.tables[name][frame.columns], frame)


def page_data(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text("utf-8"))[1])


@pytest.mark.parametrize("labels", [None, table(), table((0, ATTACK, 0, 9))])
@pytest.mark.parametrize("bouts", [table(), table((1, ATTACK, 0, 5))])
def test_six_columns_no_run_and_maybe_no_labels_or_bouts(tmp_path, capsys, labels, bouts):
    dataset(tmp_path / "data", *({"dose": dose, "labels": labels} for dose in (0, 1)))
    bouts.to_csv(tmp_path / "bouts.csv", index=False)
    paths = [str(tmp_path / name) for name in ("data", "bouts.csv", "r.html")]
    assert main(["report", *paths[:2], "--out", paths[2], "--compare", "dose"]) == 0
    assert "r_tables" in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "r_tables/animals.csv")["total_s"].tolist() == [
        0.5 * len(bouts),
        0,
    ]
    assert (tmp_path / "r_tables/scores.csv").exists() == (labels is not None)
    assert len(page_data(tmp_path / "r.html")["videos"]) == 2


def test_nothing_listed_and_nothing_found(tmp_path):
    made = report(dataset(tmp_path, {}, behaviors_labeled=[]), table(), tmp_path / "r.html")
    assert made.tables["animals"].empty
    assert "no behaviours are listed" in made.page.read_text("utf-8")


def test_names_stay_text(tmp_path):
    names = ["</script><script>alert(1)</script>", "=cmd|'x'!A1", '_$\\bad{$ "q" {{7*7}}\x07鼠']
    whats = [f"mouse1,mouse2,{name}" for name in names]
    bouts = table(*((k, what, 0, 10 * k) for what in whats for k in (1, 2, 3)))
    rows = [dict.fromkeys(["video_name", "mouse1_name", "=g"], name) for name in names]
    videos = dataset(tmp_path, *({**r, "labels": bouts[:1]} for r in rows), behaviors_labeled=whats)
    made = report(videos, bouts.assign(confidence=0.6), tmp_path / "r.html", compare="=g")

    html = made.page.read_text("utf-8")
    assert (html.count("<script"), html.count("</script")) == (2, 2)
    assert page_data(made.page)["actions"] == sorted(names)
    pictures = map(base64.b64decode, re.findall(r"svg\+xml;base64,([^\"]+)", html))
    texts = {text for svg in pictures for text in ElementTree.fromstring(svg).itertext()}
    assert {names[1], '_$\\bad{$ "q" {{7*7}} 鼠'} <= texts
    for path in made.folder.glob("*.csv"):
        with path.open(encoding="utf-8") as file:
            assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
    assert "'=cmd" in (made.folder / "animals.csv").read_text("utf-8")


def test_only_an_earlier_report_is_replaced_and_only_whole(tmp_path, monkeypatch):
    videos, bouts = dataset(tmp_path / "data", {"dose": 0}, {"dose": 1}), table((1, ATTACK, 0, 5))
    page, folder = tmp_path / "r.html", tmp_path / "r_tables"
    report(videos, bouts, page, compare="dose")
    (folder / "mine.csv").write_text("mine")
    report(videos, bouts, page)
    assert {p.stem for p in folder.glob("*.csv")} == {
        "animals",
        "bins",
        "pairs",
        "videos",
        "uncertain",
        "transitions",
        "occupancy",
        "mine",
    }

    (folder / "groups.csv").write_text("mine too")
    before = {path: path.read_bytes() for path in (page, *folder.glob("[!.]*"))}
    with pytest.raises(DataError, match=r"groups\.csv that no report wrote"):
        report(videos, table(), page, compare="dose")

    def full(table, path, write=reporting.write_table):
        if path.stem == "videos":
            raise DataError("The disk is full.")
        write(table, path)

    monkeypatch.setattr(reporting, "write_table", full)
    with pytest.raises(DataError, match="full"):
        report(videos, table(), page)
    assert before == {path: path.read_bytes() for path in (page, *folder.glob("[!.]*"))}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compare": "doze"}, "Did you mean 'dose'"),
        ({"compare": "lab_id"}, "makes 1 group"),
        ({"compare": "dose", "reference": "9"}, "no group '9'"),
        ({"reference": "0"}, "Name the column"),
        ({"cage": "dose"}, "Name the column"),
        ({"compare": "dose", "cage": "box"}, "no column 'box'"),
        ({"compare": "dose,dose"}, "two different ones"),
        ({"bin_seconds": 0}, "bin of 0 s"),
        ({"bin_seconds": float("nan")}, "bin of nan s"),
        ({"actions": ["atack"]}, "Did you mean 'attack'"),
        ({"clips": "nowhere"}, "clips.json"),
        ({"run": "nowhere"}, "nowhere"),
        ({"out": "bouts.csv"}, "ends in .html"),
        ({"bouts": table((5, ATTACK, 0, 5))}, "bouts of video 5"),
        ({"bouts": table((1, ATTACK, 0, 5), confidence=80)}, "from 0 to 1"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    videos = dataset("data", {"dose": 0}, {"dose": 1})
    with pytest.raises(DataError, match=message):
        report(videos, **{"bouts": table(), "out": "r.html", **settings})
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_a_trial_outside_its_video_is_refused(tmp_path):
    with pytest.raises(DataError, match="video 1: the trial runs from 12 to 10 s"):
        load_study(dataset(tmp_path, {"trial_start_s": 12}), table())
