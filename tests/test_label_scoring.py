"""From a label file to bouts: who is meant, what the modifiers say, and the film's time."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mouse_feats.core.errors import DataError
from mouse_feats.data.clock import Clock
from mouse_feats.data.dataset import load_dataset
from mouse_feats.formats.label_bouts import looked_for, score_video, union_of
from mouse_feats.formats.naming import Cast
from mouse_feats.formats.observations import join_observations
from mouse_feats.formats.options import ImportConfig
from mouse_feats.formats.reading import read_observations

PAIR, TRIO, STEADY = ("resident", "intruder"), ("A", "B", "C"), Clock(10)
FACTS = "Observation id,Source,Time offset (s),Media duration (s),FPS (frame/s)"
EVENT = "Subject,Behavior,Modifier #1,Modifier #2,Behavior type,Start (s),Stop (s)"


def export(*rows, facts="day1,player #1:day1.mp4,0,10,10", header=FACTS):
    "An aggregated export in which row k lasts from second k to k + 1."
    lines = (f"{facts},{row},STATE,{k},{k + 1}" for k, row in enumerate(rows))
    return "\n".join([f"{header},{EVENT}", *lines])


@pytest.fixture
def read(tmp_path):
    def read(text, name="day1.csv", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding=encoding)
        (seen,) = read_observations(tmp_path / name)
        return seen

    return read


def score(seen, names=PAIR, frames=100, clock=STEADY, **settings):
    notes, config = [], ImportConfig(**settings)
    return score_video(seen, Cast(names, names), frames, clock, config, {}, notes), notes


def bouts(*args, **settings):
    return [(*behavior, start, stop) for behavior, start, stop in score(*args, **settings)[0].bouts]


def behaviors(*args, **settings):
    return [bout[:3] for bout in bouts(*args, **settings)]


def test_modifiers_that_are_no_animals_keep_actions_apart(read):
    seen = read(export(",explore,novel,", ",explore,familiar,None"))
    scoring, notes = score(seen, ("mouse",))
    assert [b.action for b, _, _ in scoring.bouts] == ["explore (novel)", "explore (familiar)"]
    assert "--ignore-modifiers" in notes[0]
    assert union_of([scoring])[1] == []  # a plain `explore` is not claimed to be absent
    assert behaviors(seen, ("mouse",), ignore_modifiers=True) == [(1, 1, "explore")] * 2
    renames = {"explore": "look", "look (novel)": "novel"}
    found = behaviors(seen, ("mouse",), rename_actions=renames)
    assert found == [(1, 1, "novel"), (1, 1, "look (familiar)")]
    assert behaviors(seen, ("mouse",), drop_actions=["explore"]) == []
    assert behaviors(seen, solo=["explore"], agent="intruder")[0] == (2, 2, "explore (novel)")
    config = ImportConfig(looked_for=["explore"])
    wanted = looked_for(Cast(("m",), ("m",)), *union_of([scoring]), config, {})
    assert {b.action for b in wanted} == {"explore (novel)", "explore (familiar)"}
    objects = behaviors(seen, ("mouse", "novel", "familiar"), agent="mouse")
    assert objects == [(1, 2, "explore"), (1, 3, "explore")]


def test_one_action_however_it_was_typed(read):
    typed = ["léchage", "LÉCHAGE", "le\u0301chage", "léchage.", "\uff4céchage"]
    seen = read(export(*(f"resident,{action},," for action in typed)))
    assert behaviors(seen) == [(1, 2, "léchage")] * 5


def test_an_export_whose_thousands_a_spreadsheet_grouped(read):
    seen = read(export("a,b,,", facts='day1,player\xa0#1:day1.mp4,0,"1,600.000",25.000'))
    assert (seen.media, seen.duration, seen.fps) == (("day1.mp4",), 1600, 25)


def test_a_target_need_not_act(read):
    seen = read(export("A,sniff,B,flank", 'A,sniff,"B,C",nose'))
    kinds = [(1, 2, "sniff (flank)"), (1, 2, "sniff (nose)"), (1, 3, "sniff (nose)")]
    assert behaviors(seen, TRIO) == kinds
    assert behaviors(seen, TRIO, ignore_modifiers=True) == [(*b[:2], "sniff") for b in kinds]
    assert behaviors(seen, ("A", "B"), drop_animals=["C"]) == kinds[:2]
    assert behaviors(seen, ("A", "x", "C"), rename_animals={"B": "x"}) == kinds
    assert score(seen, TRIO)[0].animals == set(TRIO)


def test_a_subject_as_modifier_must_be_matched_to_an_animal(read):
    seen = read(export("resident,sniff,pup,", "pup,squeak,,"))
    with pytest.raises(DataError, match="row 2: the target 'pup' is none of the animals"):
        score(seen)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            ["resident,attack,1,", "resident,attack,2,"],
            [(1, 2, "attack (1)"), (1, 2, "attack (2)")],
        ),
        (["intruder,attack,1,"], [(2, 1, "attack (1)")]),
        (["1,attack,2,", "2,attack,1,"], [(1, 2, "attack"), (2, 1, "attack")]),
        (["1,attack,2,", "1,attack,1,"], [(1, 2, "attack (2)"), (1, 2, "attack (1)")]),
        (["1,attack,2,", "1,attack,5,"], [(1, 2, "attack (2)"), (1, 2, "attack (5)")]),
    ],
)
def test_a_number_is_an_animal_only_where_the_animals_are_numbered(read, rows, expected):
    assert behaviors(read(export(*rows)), PAIR) == expected


@pytest.mark.parametrize("name", ["Time", "Status", "Subject", "Behavior", "FPS", "Modifier"])
@pytest.mark.parametrize("tabular", [False, True])
def test_an_independent_variable_may_have_any_name(read, name, tabular):
    facts = "day1,player #1:day1.mp4,0,10,10,morning"
    text = export("resident,sniff,,", facts=facts, header=f"{FACTS},{name}")
    if tabular:
        rows = [f"{facts},resident,sniff,{press}" for press in ("START,0", "STOP,1")]
        text = "\n".join([f"{FACTS},{name},Subject,Behavior,Behavior type,Time", *rows])
    assert bouts(read(text)) == [(1, 2, "sniff", 0, 10)]


def test_an_export_names_every_camera_and_only_a_rate_that_they_share(read):
    source = "day1,player #1:side.mp4|player #2:top.mp4,0,10|10"
    same, mixed = (read(export("a,b,,", facts=f"{source},{fps}")) for fps in ("25|25", "25|50"))
    assert (same.media, same.fps, mixed.fps) == (("side.mp4", "top.mp4"), 25, None)


def test_an_export_on_a_calendar_clock_asks_for_the_project(read):
    text = export("resident,sniff,,").replace("STATE,0,1", "STATE,1700000001,1700000003")
    with pytest.raises(DataError, match=r"creation date.*Import the BORIS project"):
        score(read(text))
    assert bouts(read(text.replace("mp4,0,", "mp4,1700000000,"))) == [(1, 2, "sniff", 10, 30)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_project_in_each_encoding(read, encoding):
    project = {
        "project_format_version": "7.0",
        "behaviors_conf": {"0": {"code": "léchage", "type": "Point event"}},
        "observations": {"Müller": {"events": [[1, "", "léchage", "", ""]]}},
    }
    seen = read(json.dumps(project, ensure_ascii=False), "a.boris", encoding)
    assert (seen.name, seen.actions) == ("Müller", ("léchage",))


def binary(header, *rows):
    return "\n".join([f"time,{header}", *(f"{k}.0,{row}" for k, row in enumerate(rows))])


def test_a_binary_table_has_its_subject_in_its_name(read):
    text = binary("bite,sniff (resident)", "0,0", "0,1", "2,1", "0,0")
    expected = [(2, 1, "bite", 20, 30), (2, 1, "sniff", 10, 30)]
    assert bouts(read(text, "day_1_intruder.csv"), agent="resident") == expected
    assert bouts(read(text, "day1_pup_a.csv"), rename_animals={"pup_a": "intruder"}) == expected
    twice = binary("sniff,sniff", "1,0", "0,1", "0,0")  # as BORIS writes it without modifiers
    assert bouts(read(twice, "day1_resident.csv")) == [(1, 2, "sniff", 0, 20)]
    with pytest.raises(DataError, match="has no subject"):
        score(read(twice, "trial_2.csv"), ("1", "2"))


def test_a_column_of_zeros_needs_no_target(read):
    scoring, _ = score(read(binary("bite,sniff (B)", "0,1", "0,0"), "day1_A.csv"), TRIO)
    assert sorted(scoring.lists) == [(1, 2, "bite"), (1, 2, "sniff"), (1, 3, "bite")]


def test_files_of_different_subjects_are_joined(read):
    first = read(binary("attack", 1, 0, 0), "day1_resident.csv")
    second = read(binary("sniff", 0, 1), "day1_intruder.csv")
    in_frames = read("agent,action,start_frame,stop_frame\nintruder,sniff,10,20")
    for other in (second, in_frames):
        both = join_observations([first, other])
        assert bouts(both) == [(1, 2, "attack", 0, 10), (2, 1, "sniff", 10, 20)]
    assert score(join_observations([first, second]))[0].scored == [(0, 20)]


@pytest.mark.parametrize("names", [PAIR, ("mouse",)])
@pytest.mark.parametrize("text", [binary("rear", 1, 0), export("mouse1,rear,,"), "rear\n0\n1"])
def test_rival_scorings_are_never_added_up(read, names, text):
    rivals = [read(text, f"day1_{rater}.csv") for rater in ("anna", "ben")]
    with pytest.raises(DataError, match=r"day1_anna\.csv.*day1_ben\.csv.* score the same video"):
        score(join_observations(rivals), names, agent="mouse1")


def test_deepethogram_frames_that_are_not_yet_labelled(read):
    flags = ["-1,-1"] * 300 + ["1,0", "0,1", "0,1", "-1,-1"]
    text = "\n".join([",background,groom", *(f"{k},{row}" for k, row in enumerate(flags))])
    scoring, _ = score(read(text), ("mouse",), frames=304)
    assert scoring.bouts == [((1, 1, "groom"), 301, 303)]
    assert (scoring.scored, scoring.actions) == ([(300, 303)], ["groom"])


def test_a_background_label_needs_no_channel(shared):
    (seen,) = read_observations(shared / "data/formats/caltech/10_annot.txt")
    splits = [load_dataset(shared / "data/rats", split) for split in ("train", "test")]
    (video,) = (video for split in splits for video in split if video.video_id == 10)
    stored = video.bouts()[["action", "start_frame", "stop_frame"]].values.tolist()
    for label in ("base", "S1:base"):
        scoring, _ = score(seen, PAIR, 14957, Clock(30), unscored=[label], undirected=["all"])
        assert tuple(scoring.scored) == video.scored_frames
        found = [[behavior.action, start, stop] for behavior, start, stop in scoring.bouts]
        assert sorted(b for b in found if b[0] in {s[0] for s in stored}) == sorted(stored)


def test_without_channels_a_label_is_unscored_whatever_else_happens(read):
    seen = read("action,start_s,stop_s\nhidden,1,3\nrear,2,4")
    assert score(seen, ("m",), unscored=["hidden"])[0].scored == [(0, 10), (30, 100)]


STEPS = st.lists(st.sampled_from([1, 1, 1, 1, 1, 1.5, 2, 60]), min_size=12, max_size=40)


@settings(max_examples=30)
@given(STEPS, st.integers(0, 5), st.integers(1, 5))
def test_times_land_on_the_frames_that_were_shown_then(tmp_path_factory, steps, start, length):
    times, stop = np.cumsum([0, *steps]) / 30, start + length
    film, frames, shown = Clock(30, times), len(times), times.round(3)
    facts = f"day1,player #1:day1.mp4,0,{times[-1] + 1 / 30:.3f},30"
    boris = export(",rear,,", facts=facts)
    texts = [
        boris.removesuffix("0,1") + f"{shown[start]},{shown[stop]}",
        "time,rear\n" + "".join(f"{t},{int(start <= k < stop)}\n" for k, t in enumerate(shown)),
        f"action,start_frame,stop_frame,start_s,stop_s\nrear,{start},{stop},{shown[start]},"
        f"{shown[stop]}",
    ]
    for text in texts:
        (path := tmp_path_factory.mktemp("film") / "day1.csv").write_text(text)
        scoring, notes = score(*read_observations(path), ("m",), frames, film)
        assert scoring.bouts == [((1, 1, "rear"), start, stop)]
        assert (scoring.scored, notes) == ([(0, frames)], [])


def test_seconds_that_disagree_with_their_frames_are_named(read):
    header = "action,start_frame,stop_frame,start_s,stop_s\n"
    scoring, (note,) = score(read(header + "rear,0,10,0,1.05\nrear,20,30,2,4.5"), ("m",))
    assert scoring.bouts[1][1:] == (20, 30)
    assert note.startswith("day1.csv, row 3: the seconds are not those of the frames")
    assert score(read(header + "rear,14,26,1,3"), ("m",))[1] == []  # rounded to whole seconds
