"""What a real Jupyter kernel shows of our results, errors and progress, and the order of videos."""

import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from jupyter_client.manager import start_new_kernel

import mouse_feats as mf
from mouse_feats.data.simulate import simulate_recording

NASTY = "<img src=x onerror=alert(1)>"
NAMES = ["day1", "day10", "day2", NASTY]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    recordings = [
        simulate_recording(seed=k, video_id=k, video_name=name, seconds=20, labeled=["sniff"])
        for k, name in enumerate(NAMES, 1)
    ]
    return mf.write_dataset(tmp_path_factory.mktemp("videos"), recordings)


@pytest.fixture(scope="module")
def client(videos):
    manager, client = start_new_kernel(startup_timeout=300)
    try:
        run(client, f"import mouse_feats as mf; videos = mf.load_dataset({str(videos.root)!r})")
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def run(client, code, status="ok"):
    "The outputs of a cell, each as its kind and content."
    said = []
    reply = client.execute_interactive(textwrap.dedent(code), output_hook=said.append, timeout=300)
    assert reply["content"]["status"] == status, reply["content"]
    outputs = [(message["msg_type"], message["content"]) for message in said]
    return [output for output in outputs if output[0] not in ("status", "execute_input")]


@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        ("videos", "&lt;img.*day1<.*day2<.*day10<"),
        ("videos[3]", "&lt;img.*<svg"),
        (f"mf.Tracks(videos[0].tracks().xy[:, :1, :1], (1,), ({NASTY!r},))", "<svg.*&lt;img"),
        ("mf.score(videos, videos.bouts().iloc[::2].assign(confidence=1.0))", "F1 0.*sniff.*<svg"),
        ("mf.check_dataset(videos.root)", "Findings.*4 videos"),
        ("mf.load_study(videos, videos.bouts())", "&lt;img.*day1, day2, day10.*sniff"),
    ],
)
def test_results_have_a_short_form_in_which_names_stay_text(client, videos, code, wanted):
    html = run(client, code)[-1][1]["data"]["text/html"]
    assert re.search(wanted, html)
    assert "<img" not in html
    assert str(videos.root.parent) not in html
    assert len(html) < 10_000
    run(client, "import sys; assert 'torch' not in sys.modules")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, 0, np.inf])
@pytest.mark.parametrize("shape", [(1, 1, 1), (216_000, 2, 3), (5, 9, 2), (5, 0, 2)])
def test_any_tracks_can_be_shown(shape, value):
    xy = np.broadcast_to(np.float32(value), (*shape, 2))
    html = mf.Tracks(xy, tuple(range(shape[1])), tuple("abc"[: shape[2]]))._repr_html_()
    assert not re.search(r"[ML ]-?(nan|inf)", html)
    assert len(html) < 20_000


def test_an_error_is_brief_and_its_traceback_is_at_hand(client):
    ((kind, error),) = run(client, "x = 1\nvideos['dy10']", "error")
    text = "\n".join(error["traceback"])
    assert (kind, error["ename"], len(text.splitlines())) == ("error", "DataError", 3)
    assert "Did you mean 'day10'?\nFrom line 2: videos['dy10']" in text
    assert "_named" in str(run(client, "%tb verbose"))
    assert len(run(client, "videos['']", "error")[0][1]["traceback"]) == 3


def test_tab_completes_names(client):
    found = client.complete('videos["day1', reply=True, timeout=300)["content"]["matches"]
    assert {name.strip('"]') for name in found} == {"day1", "day10"}


def test_a_bar_is_one_output_that_needs_no_widgets(client):
    code = """
        from mouse_feats.core.progress import Progress
        for _ in Progress(range(3), "Quick", leave=False): pass
        for _ in Progress(range(3), "<Long>", disable=None, mininterval=0): pass
    """
    kinds, contents = zip(*run(client, code), strict=True)
    assert (kinds[0], {*kinds[1:]}) == ("display_data", {"update_display_data"})
    assert re.search('value="3" max="3".*&lt;Long&gt;: 100%', contents[-1]["data"]["text/html"])
    gone = run(client, "for _ in Progress(range(3), leave=False, delay=0): pass")
    assert gone[-1][1]["data"]["text/html"] == ""


def test_an_import_keeps_its_ids_and_lists_videos_in_order(tmp_path):
    for k in (1, 2, 10):
        (tmp_path / f"day{k}.csv").write_text(f"frame,mouse_id,bodypart,x,y\n{k},a,nose,{k},2\n")
    plan = mf.import_files(sorted(tmp_path.glob("*.csv")), tmp_path / "data", fps=30)
    assert [(v.video_id, v.name) for v in plan.dataset] == [(1, "day1"), (2, "day10"), (3, "day2")]
    for shown in (str(plan), plan._repr_html_()):
        assert re.findall(r"day(\d+)\.csv", shown)[:3] == ["1", "2", "10"]
    assert str(tmp_path) not in plan._repr_html_()


def test_help_maps_every_name_and_imports_none():
    code = "import sys, mouse_feats as mf; help(mf); assert 'numpy' not in sys.modules"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert set(re.findall(r"\w+", said.stdout)) >= set(mf.__all__)
    assert len(said.stdout.splitlines()) < 100
    assert dir(mf) == mf.__all__
