import json
import subprocess
import sys

import pandas as pd
import pytest

import mouse_feats as mf
from mouse_feats.cli import main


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
