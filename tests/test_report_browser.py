"""The report in a real browser, opened from a file."""

import itertools
import shutil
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

pytestmark = pytest.mark.slow
NAMES = ["</script><script>alert(1)</script>", "<img src=x onerror=alert(2)> \"'&amp;", "=cmd $x$"]
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
QUIET += " --disable-component-update --disable-sync"


@pytest.fixture
def tab():
    """A tab that keeps its `requests`, and fails the test on any script error or alert."""
    api = pytest.importorskip("playwright.sync_api", reason="needs the `browser` extra")
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (path := next(found, None)) is None:
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET.split())
        page, problems = browser.new_page(viewport={"width": 1280, "height": 900}), []
        page.asked = []
        page.on("request", lambda request: page.asked.append(request.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        yield page
        browser.close()
    assert problems == []


def column(tab, table, k):
    return tab.locator(f"[data-table={table}] tbody td:nth-child({k})").all_text_contents()


def test_names_are_text_and_a_bout_plays_its_clip(tmp_path, tab):
    home = tmp_path / "before"
    recordings = [
        simulate_recording(
            seed=k, seconds=20, video_id=k, video_name=name, mouse1_name=name, dose=name
        )
        for k, name in enumerate(NAMES)
    ]
    for recording in recordings:
        labeled = recording.row["behaviors_labeled"]
        labeled[:] = [entry.replace("sniff", NAMES[0]) for entry in labeled]
        recording.bouts["action"] = recording.bouts["action"].replace("sniff", NAMES[0])
    videos = write_dataset(home / "data", recordings, "test")
    bouts = videos.bouts().iloc[1:]
    chosen = bouts[bouts["action"] == NAMES[0]].tail(1)
    (clip,) = cut_clips(videos, chosen, home / "my #1 clips? 5%", progress=False)["file"]
    report(videos, bouts, home / "r.html", compare="dose", clips=home / "my #1 clips? 5%")
    page = home.rename(tmp_path / "moved") / "r.html"

    tab.goto(page.as_uri())
    assert [url for url in tab.asked if not url.startswith("data:")] == [page.as_uri()]
    assert column(tab, "videos", 1) == NAMES
    assert NAMES[0] in tab.locator("#ethogram title").all_text_contents()
    assert NAMES[0] in tab.inner_text("#methods")
    assert tab.locator("script").count() == 2
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 100)")

    tab.click("#ethogram .clip[data-kind=bout]")
    for _ in range(100):  # the page's policy forbids the eval that wait_for_function uses
        if tab.locator("video").evaluate("film => film.currentTime") > 0.2:
            break
        tab.wait_for_timeout(100)
    assert tab.locator("video").evaluate("film => film.currentTime > 0.2 && film.videoWidth > 0")
    assert tab.locator("video").is_visible()
    assert tab.locator("video").evaluate("film => film.currentSrc").endswith(clip)
    tab.keyboard.press("Escape")

    tab.click("[data-table=disagreements] tbody button")
    assert tab.locator("#video").evaluate("list => list.selectedIndex") == 0
    assert tab.locator("#ethogram .marked").count() == 1
    tab.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert tab.locator("#printed svg").count() == 3
    assert all(url.startswith(("file:", "data:")) for url in tab.asked)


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


def test_500_videos_stay_usable(tmp_path, tab):
    bouts = large_study(tmp_path / "data")
    began = time.perf_counter()
    made = report(tmp_path / "data", bouts, tmp_path / "r.html", compare="dose")
    written = time.perf_counter()
    tab.goto(made.page.as_uri())
    tab.wait_for_selector("#ethogram rect")
    opening, size = time.perf_counter() - written, made.page.stat().st_size / 1e6
    print(f"{size:.1f} MB, written in {written - began:.0f} s, opened in {opening:.1f} s")
    assert size < 7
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
    drawn = tab.locator("#ethogram [data-kind=bout]")
    assert drawn.count() == (whole := made.tables["videos"]["bouts"].iloc[499])
    area = tab.locator("#ethogram svg").bounding_box()
    tab.mouse.move(area["x"] + 500, area["y"] + 100)
    tab.mouse.down()
    tab.mouse.move(area["x"] + 600, area["y"] + 100)
    tab.mouse.up()
    assert 0 < drawn.count() < whole / 3
