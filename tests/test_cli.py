import argparse
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import mouse_feats as mf
from mouse_feats.cli import build_parser, main

NBS = Path(__file__).parents[1] / "nbs"


def commands(parser, name=""):
    "Each command that can be run, with its parser."
    families = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    if not families:
        return {name.strip(): parser}
    inner = [commands(sub, f"{name} {word}") for word, sub in families[0].choices.items()]
    return {key: value for found in inner for key, value in found.items()}


COMMANDS = commands(build_parser())
PAGES = [
    NBS / "index.ipynb",
    *sorted([*NBS.glob("guides/*.ipynb"), *NBS.glob("tutorials/*.ipynb")]),
]


def prose(page):
    cells = json.loads(page.read_text(encoding="utf-8"))["cells"]
    return "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from mouse_feats.cli import build_parser; build_parser().format_help();"
        "assert not {'torch', 'numpy', 'pandas', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_loads():
    assert all(callable(getattr(mf, name)) for name in mf.__all__)
    assert "FeaturesLookupGPU" in mf.__all__


def test_the_main_job(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mf.simulate_dataset("data", videos_per_lab=2, test_videos_per_lab=1, seconds=20)
    (tmp_path / "small.toml").write_text("batch_size = 2\n[model]\nwidth = 8\ndepth = 2\n")

    def run(command):
        assert main(command.split()) == 0
        return capsys.readouterr().out

    assert "threshold" in run("train data --out run --steps 3 --config small.toml")
    assert mf.load_run("run").config.model.width == 8
    run("predict run data --out bouts.csv")
    scores = json.loads(run("score data bouts.csv --json"))
    assert scores["mean_f1"] == mf.score("data", "bouts.csv").mean_f1

    run("predict run data --out submission.csv --kaggle")
    submission, test = pd.read_csv("submission.csv"), mf.load_dataset("data", "test")
    assert list(submission) == ["row_id", *pd.read_csv("bouts.csv").columns[:6]]
    scores = json.loads(run("score data submission.csv --kaggle --json"))
    assert scores["mean_f1"] == mf.mabe_score(test.bouts(), submission, test.table)


@pytest.mark.parametrize(
    "command", ["train none --out run", "predict none none --out b.csv", "score none b.csv"]
)
def test_bad_data_is_one_line_and_exit_1(tmp_path, capsys, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 1
    said = capsys.readouterr()
    assert (said.out, said.err.count("\n"), said.err[:11]) == ("", 1, "error: none")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["", "train", "bench", "score a b --kaggle --actions x"])
def test_bad_usage_is_exit_2(command):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_explains_its_arguments_and_has_a_true_example(name):
    parser = COMMANDS[name]
    assert all(action.help for action in parser._actions)
    example = shlex.split(parser.epilog.partition("mouse-feats")[2])
    assert build_parser().parse_args(example).handler is parser.get_default("handler")


def test_a_flag_is_read_alike_in_every_command():
    seen = {}
    for parser in COMMANDS.values():
        for action in parser._actions:
            for flag in action.option_strings:
                way = (type(action), action.type, action.nargs)
                assert seen.setdefault(flag, way) == way, f"{parser.prog} {flag}"


def test_a_repeated_list_of_names_adds_up():
    args = build_parser().parse_args(["score", "a", "b", "--actions=x,y", "--actions=z"])
    assert args.actions == ["x", "y", "z"]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("", "Start with `mouse-feats demo`"),
        ("seek", "Follow one animal through a video"),
        ("train a --out b --step 3", "mouse-feats train: error: .* Did you mean --steps"),
    ],
)
def test_bad_usage_shows_the_way(capsys, command, said):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert re.search(said, capsys.readouterr().err)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_manual_names_only_what_exists(page):
    text = prose(page)
    for line in re.findall(r"mouse-feats +(\w[^`#\n]*)", text):
        (name,) = [name for name in COMMANDS if f"{' '.join(line.split())} ".startswith(f"{name} ")]
        assert set(re.findall(r"--[\w-]+", line)) <= set(COMMANDS[name]._option_string_actions)
    assert set(re.findall(r"\bmf\.(\w+)", text)) <= set(mf.__all__)
    for link in re.findall(r"\]\(([^):#]+)[)#]", text):
        assert (page.parent / link).exists(), link
