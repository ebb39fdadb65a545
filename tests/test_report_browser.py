"""The report in a real browser, opened from a file."""

import itertools
import re
import time

import numpy as np
import pandas as pd
import pytest

from mouse_feats.data.bouts import BOUT_COLUMNS
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording, write_dataset
from mouse_feats.review.clips import cut_clips
from mouse_feats.review.report import report

NAMES = ["</script><script>alert(1)</script>", "<img src=x onerror=alert(2)> \"'&amp;", "=cmd $x$"]


@pytest.fixture
def tab(browser, request):
    """A tab that keeps what it `asked` for, and fails the test on any script error or alert."""
    options = getattr(request, "param", {"viewport": {"width": 1280, "height": 900}})
    with browser.new_context(**options) as context:
        page, problems = context.new_page(), []
        page.asked = []
        page.on("request", lambda request: page.asked.append(request.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        yield page
    assert problems == []


def column(tab, table, k):
    return tab.locator(f"[data-table={table}] tbody td:nth-child({k})").all_text_contents()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A report that has been moved, and the name of its one clip. Its videos last 20 s, and its
    first shows mouse 1 with bouts at 2 to 4 s and, with the clip, at 10 to 11 s."""
    home = tmp_path_factory.mktemp("report") / "before"
    recordings = [
        simulate_recording(
            seed=k,
            seconds=20,
            labeled=["sniff"],
            video_id=k,
            video_name=name,
            mouse1_name=name,
            dose=name,
        )
        for k, name in enumerate(NAMES)
    ]
    for recording in recordings:
        labeled = recording.row["behaviors_labeled"]
        labeled[:] = [entry.replace("sniff", NAMES[0]) for entry in labeled]
        recording.bouts["action"] = recording.bouts["action"].replace("sniff", NAMES[0])
    videos = write_dataset(home / "data", recordings, "test")
    own = [(0, "mouse1", "mouse2", NAMES[0], *span) for span in [(60, 120), (300, 330)]]
    own = pd.DataFrame(own, columns=BOUT_COLUMNS)
    bouts = pd.concat([own, videos.bouts().query("video_id > 0")], ignore_index=True)
    (clip,) = cut_clips(videos, own.tail(1), home / "my #1 clips? 5%", progress=False)["file"]
    report(videos, bouts, home / "r.html", compare="dose", clips=home / "my #1 clips? 5%")
    return (home.rename(home.with_name("moved")) / "r.html").as_uri(), clip


def test_names_are_text_and_nothing_is_fetched(written, tab):
    tab.goto(written[0])
    assert [url for url in tab.asked if not url.startswith("data:")] == [written[0]]
    assert column(tab, "videos", 1) == NAMES
    assert NAMES[0] in tab.locator("#ethogram .mf-row > span").all_text_contents()
    assert NAMES[0] in tab.inner_text("#methods")
    assert tab.locator("script").count() == 2
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 100)")

    tab.click("[data-table=disagreements] tbody button")
    assert tab.locator("#video").evaluate("list => list.selectedIndex") == 0
    assert tab.locator("#ethogram [data-kind=stretch]").count() > 0
    tab.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert tab.locator("#printed .mf-timeline").count() == 3


FIRST, SECOND = "0:02.00 to 0:04.00, 2.00 s", "0:10.00 to 0:11.00, 1.00 s"


def at(tab, seconds):
    """The point of the first row that lies at `seconds`, while the whole video is in view."""
    lane = tab.locator("#ethogram .mf-row > svg").first
    lane.evaluate("lane => lane.scrollIntoView({block: 'center'})")
    box = lane.bounding_box()
    return box["x"] + box["width"] * seconds / 20, box["y"] + box["height"] / 2


def told(tab):
    return tab.inner_text("#ethogram .mf-told")


def bouts_in_view(tab):
    bars = tab.locator("#ethogram [data-kind=bout]")
    return bars.evaluate_all("bars => bars.reduce((sum, bar) => sum + +bar.dataset.count, 0)")


def assert_plays(tab, clip):
    film = tab.locator("video")
    for _ in range(100):  # the page's policy forbids the eval that wait_for_function uses
        if film.evaluate("film => film.currentTime > 0.1"):
            break
        tab.wait_for_timeout(100)
    assert film.evaluate("film => film.currentTime > 0.1 && film.videoWidth > 0")
    assert film.is_visible()
    assert film.evaluate("film => film.currentSrc").endswith(clip)
    assert all(url.startswith(("file:", "data:")) for url in tab.asked)


def test_timeline_by_mouse(written, tab):
    tab.goto(written[0])
    tab.mouse.move(*at(tab, 3))
    assert told(tab).endswith(FIRST)
    tab.mouse.move(*at(tab, 8))
    tab.mouse.down()
    tab.mouse.move(*at(tab, 13))
    tab.mouse.up()
    assert bouts_in_view(tab) == 1
    assert "0:12" in tab.inner_text("#ethogram .mf-axis")
    tab.get_by_role("button", name="Whole video").click()
    assert bouts_in_view(tab) == 2
    tab.mouse.click(*at(tab, 10.5))
    assert_plays(tab, written[1])


PHONE = {"viewport": {"width": 400, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest.mark.parametrize("tab", [PHONE], indirect=True)
def test_timeline_by_touch_on_a_phone(written, tab):
    tab.goto(written[0])
    tab.touchscreen.tap(*at(tab, 3))
    assert told(tab).endswith(FIRST)
    for _ in range(2):
        tab.get_by_role("button", name="Zoom in").tap()
    assert bouts_in_view(tab) == 1
    tab.get_by_role("button", name="Next bout").tap()
    for name in tab.locator("#ethogram .mf-row > :is(b, span)").all():
        box = name.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= 400
    assert tab.evaluate("document.documentElement.scrollWidth") <= 400
    tab.get_by_role("button", name="Whole video").tap()
    tab.touchscreen.tap(*at(tab, 10.5))
    assert_plays(tab, written[1])


def test_timeline_by_keyboard_alone(written, tab):
    def press_until(key, done):
        assert any(tab.keyboard.press(key) or done() for _ in range(150))

    tab.goto(written[0])
    press_until("Tab", tab.locator("#ethogram .mf-rows:focus").count)
    press_until(".", lambda: told(tab).endswith(FIRST))
    for key in "++":
        tab.keyboard.press(key)
    assert bouts_in_view(tab) == 1
    press_until(".", lambda: told(tab).endswith(SECOND))
    tab.keyboard.press("Enter")
    assert_plays(tab, written[1])
    for key in ("Escape", "z"):
        tab.keyboard.press(key)
    assert bouts_in_view(tab) == 2
    tab.keyboard.press("ArrowDown")
    assert told(tab).startswith("mouse2 →")


def large_study(root, count=500):
    """Made-up bouts in ten-minute videos of four mice, tracked only in their first frames."""
    pairs = itertools.permutations(["mouse1", "mouse2", "mouse3", "mouse4"], 2)
    asked = [(*pair, action) for pair in pairs for action in ("attack", "chase", "sniff")]
    asked += [(f"mouse{m}", "self", action) for m in range(1, 5) for action in ("rear", "dig")]
    rng, size = np.random.default_rng(0), 300 * count
    bouts = pd.DataFrame(
        np.array(asked)[rng.integers(len(asked), size=size)], columns=BOUT_COLUMNS[1:4]
    )
    start = rng.integers(17_800, size=size)
    bouts = bouts.assign(video_id=np.arange(size) // 300, start_frame=start)
    bouts = bouts.assign(
        stop_frame=start + rng.integers(10, 150, size), confidence=rng.uniform(0.4, 1, size)
    )
    tracks = Tracks(np.zeros((2, 4, 1, 2), np.float32), (1, 2, 3, 4), ("nose",))
    row = {"lab_id": "A", "frames_per_second": 30, "behaviors_labeled": [*map(",".join, asked)]}
    recordings = (
        Recording({**row, "video_id": k, "dose": k % 3}, tracks, own[20:] if k % 2 else None)
        for k, own in bouts.groupby("video_id")
    )
    videos = write_dataset(root, recordings, "test")
    videos.table.assign(cnt_frames=18_000).to_csv(videos.table_path, index=False)
    return bouts


@pytest.mark.slow
def test_500_videos_stay_usable(tmp_path, tab):
    bouts = large_study(tmp_path / "data")
    began = time.perf_counter()
    made = report(tmp_path / "data", bouts, tmp_path / "r.html", compare="dose")
    written = time.perf_counter()
    tab.goto(made.page.as_uri())
    tab.wait_for_selector("#ethogram [data-kind=bout]")
    opening, size = time.perf_counter() - written, made.page.stat().st_size / 1e6
    print(f"{size:.1f} MB, written in {written - began:.0f} s, opened in {opening:.1f} s")
    assert size < 14  # megabytes: the page carries its CSV files, and a dot for every animal
    carried = re.findall(r'"csv":"([^"]*)"', made.page.read_text("utf-8"))
    assert 0 < sum(map(len, carried)) < 0.4e6 * size  # the CSV files are the lesser part
    assert opening < 10
    assert tab.locator("*").count() < 5000

    animals, box = made.tables["animals"], tab.locator("[data-table=animals]")
    for _ in range(2):
        box.get_by_role("button", name="Time (s)").click()
    times = [f"{x:.1f}" for x in animals["total_s"].nlargest(24)]
    assert column(tab, "animals", 5) == times[:12]
    box.get_by_role("button", name="Next").click()
    assert column(tab, "animals", 5) == times[12:]
    box.locator("input").fill("499 chase")
    assert column(tab, "animals", 1) == ["Video 499"] * 4

    box.locator("tbody button").first.click()
    assert bouts_in_view(tab) == (whole := made.tables["videos"]["bouts"].iloc[499])
    tab.mouse.move(*at(tab, 8))
    tab.mouse.down()
    tab.mouse.move(*at(tab, 10))
    tab.mouse.up()
    assert 0 < bouts_in_view(tab) < whole / 3
