import json

import numpy as np
import pandas as pd
import pytest

from mouse_feats.cli import main
from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.scoring.agreement import agree

COLUMNS = ["who", "clip", "action", "start_s", "stop_s"]
BOUTS = pd.DataFrame(
    [
        ("A", "v1", "rear", 1, 3),
        ("A", "v1", "rear", 6, 7),
        ("A", "v2", "rear", 0, 1),
        ("A", "v3", "rear", 0, 9),
        ("B", "v1", "Rear", 1, 2),
        ("B", "v2", "rear", 0, 2),
        ("B", "v2", "groom", 4, 5),
    ],
    columns=COLUMNS,
)


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text if isinstance(text, str) else text.to_csv(index=False))
    return path


def one_table(root):
    return write(root / "all.csv", BOUTS), {"rater_column": "who", "video_column": "clip"}


def a_file_each(root):
    parts = BOUTS.rename(columns={"clip": "video"}).groupby("who")
    return [write(root / f"{who}.csv", own) for who, own in parts], {}


def a_folder_each(root):
    for (who, clip), own in BOUTS.groupby(["who", "clip"]):
        write(root / who / f"{clip}.csv", own[COLUMNS[2:]])
    return [root / "B", root / "A"], {}


def a_file_for_each_video(root):
    for clip, own in BOUTS.groupby("clip"):
        write(root / f"{clip}.csv", own.drop(columns="clip"))
    return root, {"rater_column": "WHO"}


def a_boris_export(root):
    names = {"action": "Behavior", "start_s": "Start (s)", "stop_s": "Stop (s)"}
    export = BOUTS.rename(columns=names).assign(**{"Observation id": BOUTS["who"] + BOUTS["clip"]})
    return write(root / "all.csv", export), {"rater_column": "who", "video_column": "clip"}


def a_frame_table(root):
    rows = [
        (who, clip, f, int(((own.start_s * 10 <= f) & (f < own.stop_s * 10)).any()))
        for (who, clip), own in BOUTS[BOUTS["action"] != "groom"].groupby(["who", "clip"])
        for f in range(100)
    ]
    table = pd.DataFrame(rows, columns=["who", "clip", "frame", "rear"])
    return write(root / "all.csv", table), {"rater_column": "who", "video_column": "clip"}


@pytest.mark.filterwarnings("ignore:Left out of pairs with A")
@pytest.mark.parametrize(
    "layout",
    [one_table, a_file_each, a_folder_each, a_file_for_each_video, a_boris_export, a_frame_table],
)
def test_every_layout_gives_the_figures_on_paper(tmp_path, layout):
    labels, options = layout(tmp_path)
    agreement = agree(labels, fps=10, **options)
    (row,) = agreement.table.to_dict("records")
    assert (row["action"], row["rater_a"], row["rater_b"]) == ("rear", "A", "B")
    assert row["f1"] == agreement.mean_f1 == 2 * 2 / (4 + 3)
    assert (row["bout_f1_50"], row["time_bias"]) == (2 * 2 / (3 + 2), 3 / 4 - 1)
    assert "Left out of pairs with B, who has no such video: v3." in agreement.notes


def test_an_action_of_one_rater_counts_only_if_asked_for(tmp_path):
    path, options = one_table(tmp_path)
    with pytest.warns(DataWarning, match="A, who has no such action: groom"):
        assert agree(path, fps=10, **options).table["action"].tolist() == ["rear"]
    asked = agree(path, fps=10, actions=["Groom"], **options)
    assert asked.table[["action", "f1"]].to_numpy().tolist() == [["groom", 0]]


def test_accents_match_however_they_are_stored(tmp_path):
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path, action in zip(paths, ["dress\u00e9", "dresse\u0301"], strict=True):
        path.write_text(f"action,start_s,stop_s\n{action},0,1\n", encoding="utf-8")
    assert agree(paths, fps=10).mean_f1 == 1


def test_only_frames_that_both_scored_count(tmp_path):
    first = write(tmp_path / "a/labels.csv", "frame,rear\n0,1\n1,1\n2,\n3,0\n")
    second = write(tmp_path / "b/labels.csv", "action,start_frame,stop_frame\nrear,1,50\n")
    counts = agree([first, second], fps=10).counts
    assert counts[["rater_a", "tp", "fp", "fn"]].to_numpy().tolist() == [["a", 1, 1, 1]]


def test_animals_must_match_where_both_name_them(tmp_path):
    def rater(name, agent, target):
        text = f"agent,target,action,start_s,stop_s\n{agent},{target},sniff,0,1\n"
        return write(tmp_path / f"{name}.csv", text)

    first = rater("a", "black", "white")
    assert agree([first, rater("b", "Black", "white")], fps=10).mean_f1 == 1
    with pytest.warns(DataWarning, match="Only one of a and b names"):
        assert agree([first, rater("b", "", "")], fps=10).mean_f1 == 1
    swapped = [first, rater("b", "white", "black")]
    with pytest.warns(DataWarning, match="in common"):
        assert agree(swapped, fps=10).mean_f1 == 0
    assert agree(swapped, fps=10, undirected=["all"]).mean_f1 == 1


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ("", {"rater_column": None}, "takes two raters.*--rater-column"),
        ("", {"rater_column": "whom"}, "no column 'whom'. Did you mean 'who'"),
        ("", {"video_column": "who"}, "who"),
        ("", {"actions": ["rears"]}, "Did you mean 'rear'"),
        ("", {"fps": float("nan")}, "frame rate"),
        (",v1,rear,1,2\n", {}, "row 9: who is empty"),
        ("A,v1,rear,5,4\n", {}, "row 9: 'rear' stops at 4"),
        ("A,v1,rear,5,\nA,v1,rear,5,4\n", {}, "row 10: 'rear' stops at 4"),
    ],
)
def test_bad_input_is_named(tmp_path, extra, options, message):
    path, usual = one_table(tmp_path)
    write(path, path.read_text() + extra)
    with pytest.raises(DataError, match=message):
        agree(path, **{"fps": 10, **usual, **options})


def test_files_that_cannot_be_compared_are_refused(tmp_path):
    header = "video,action,start_s,stop_s\n"
    a, b = (write(tmp_path / f"in/{v}.csv", f"{header}{v},rear,0,1\n") for v in "ab")
    again = write(tmp_path / "in/again.csv", a.read_text())
    for message, labels in {
        "No two raters.*a has rear in a; b has rear in b": [a, b],
        "given twice": [a, a],
        "does not exist": [a, tmp_path / "c.csv"],
        "scored video 'a' twice": [again.parent, b],
    }.items():
        with pytest.raises(DataError, match=message):
            agree(labels, fps=10)


def test_three_people_on_twenty_open_field_videos(shared, capsys):
    path = shared / "data/raters/AllLabDataOFT_final.csv"
    flags = "--fps 25 --rater-column Experimenter --video-column ID --json"
    assert main(["agree", str(path), *flags.split()]) == 0
    out, err = capsys.readouterr()
    result = json.loads(out)
    assert f"warning: {path}, row 5032: left out" in err
    assert (result["videos"], len(result["raters"])) == (20, 3)
    found = {row["action"]: row for row in result["actions"]}
    for action, f1 in {"Supported": 0.888, "Unsupported": 0.744, "Grooming": 0.715}.items():
        assert round(found[action]["f1"], 3) == f1
        assert found[action]["f1_low"] < f1 < found[action]["f1_high"]

    table = pd.read_csv(path, sep=";").query("type == 'Supported'")
    totals = (table["to"] - table["from"]).groupby([table["ID"], table["Experimenter"]]).sum()
    r = totals.unstack().corr().to_numpy()[np.triu_indices(3, 1)].mean()
    assert found["Supported"]["time_r"] == pytest.approx(r, abs=0.005)
