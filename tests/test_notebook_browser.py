"""The editor in JupyterLab, driven by keys and the mouse; what it saved is read from the disk."""

import re

import numpy as np
import pandas as pd
import pytest

import mouse_feats as mf
from mouse_feats.bench.lab import open_lab
from mouse_feats.data.bouts import Behavior
from mouse_feats.data.clip_lists import clips_in, read_clip_list
from mouse_feats.data.spans import common_spans, merge_spans
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording, write_dataset
from mouse_feats.measures.zones import read_zones
from mouse_feats.video.encode import write_video

expect = pytest.importorskip("playwright.sync_api").expect
HTML = "<img src=x onerror=alert(1)>"
SNIFF, BACK, DIG = "mouse1,mouse2,sniff", "mouse2,mouse1,sniff", "mouse1,self,dig"
KINDS = "actions={'sniff': 'directed', 'dig': 'solo'}"
SIMULATED = {"approach": "directed", "sniff": "directed", "rear": "solo", "selfgroom": "solo"}
PAINTED = """canvas => [0, 1, 2, 3, 4, 5, 6, 7].reduce((number, bit) => number + 2 ** bit * (canvas
    .getContext("2d").getImageData(canvas.width * (bit + .5) / 8, 5, 1, 1).data[0] > 127), 0)"""


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    expect.set_options(timeout=60_000)
    window = {"width": 1280, "height": 800}
    with open_lab(tmp_path_factory.mktemp("lab"), browser, viewport=window) as opened:
        page = opened.page
        page.problems = problems = []
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda error: "blob:" in error.stack and problems.append(error.stack))
        yield opened


class Person:
    """Somebody at the editor, on a dataset of one video of 240 frames and two animals."""

    def __init__(self, lab, root):
        self.lab, self.page, self.root = lab, lab.page, root
        self.canvas, self.note = self.page.locator(".mf-player canvas"), self.find("note").first

    def find(self, name):
        return self.page.locator(f".mf-player .mf-{name}")

    def open(self, arguments, at):
        self.lab.command("notebook:clear-all-cell-outputs")
        expect(self.canvas).to_have_count(0)
        start = "import mouse_feats as mf, pandas as pd\n"
        self.lab.show(f"{start}editor = mf.annotate({str(self.root)!r}, {arguments}); editor")
        self.sees(at)
        self.find("where").click()

    def sees(self, frame):
        expect(self.canvas).to_have_attribute("data-frame", str(frame))

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def go(self, frame):
        """Step to `frame` with the arrow keys, once the picture stands still."""
        steps = frame - int(self.canvas.get_attribute("data-frame"))
        self.press(*["ArrowRight" if steps > 0 else "ArrowLeft"] * abs(steps))
        self.sees(frame)

    def mark(self, key, first, last):
        for frame in (first, last):
            self.go(frame)
            self.press(key)

    def answer(self, key, note):
        expect(self.find("panel")).not_to_have_attribute("aria-busy", "true")
        expect(self.page.locator("[data-do=enter]")).to_have_attribute("aria-disabled", "false")
        self.press(key)
        expect(self.note).to_contain_text(note)

    def drag(self, row, *frames):
        """Along a row of the timeline, which shows the whole video; one frame is a click."""
        lane = self.page.locator(".mf-row > svg").nth(row)
        lane.scroll_into_view_if_needed()
        box = lane.bounding_box()
        for k, frame in enumerate(frames):
            self.page.mouse.move(box["x"] + box["width"] * frame / 240, box["y"] + 11, steps=2)
            if not k:
                self.page.mouse.down()
        self.page.mouse.up()

    def stored(self):
        """The bouts of each behaviour that has any, and the frames that are scored for sniffing."""
        (video,) = mf.load_dataset(self.root)
        marks = {} if (bouts := video.bouts()) is None else video.by_behavior(bouts)
        return {str(b): own for b, own in marks.items()}, video.scored_for(Behavior(1, 2, "sniff"))


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Each frame shows its number, as eight stripes of black or white."""
    bits = (np.arange(240)[:, None] >> np.arange(320) // 40 & 1).astype(np.uint8) * 255
    frames = (np.tile(row, (240, 1)) for row in bits)
    return write_video(frames, tmp_path_factory.mktemp("film") / "film.mp4", 30)


@pytest.fixture
def person(lab, film, tmp_path):
    xy = np.zeros((240, 2, 1, 2), np.float32) + np.float32([[[100, 150]], [[220, 150]]])
    row = {"lab_id": "A", "video_id": 1, "frames_per_second": 30, "video_path": str(film)}
    row |= {"video_name": HTML, "mouse1_name": f"{HTML}1", "mouse2_name": "<b>2"}
    write_dataset(tmp_path, [Recording(row, Tracks(xy, (1, 2), ("nose",)))])
    lab.page.problems.clear()
    yield Person(lab, tmp_path)
    assert lab.page.problems == []
    expect(lab.page.locator(".jp-Cell")).to_have_count(1)  # no key has reached Jupyter


def clips(*starts, **cells):
    table = {"video_id": 1, "start_frame": [*starts], "stop_frame": [x + 30 for x in starts]}
    return f"pd.DataFrame({table | cells})"


def test_the_picture_is_the_frame_that_is_named(person):
    person.open(KINDS, at=0)
    person.press(" ")
    expect(person.canvas).to_have_attribute("data-frame", re.compile(r"\d\d"))
    person.press("i", "ArrowLeft")  # stepping pauses
    expect(person.find("play")).to_have_text("Play")
    for frame in (200, 3, 131):
        person.lab.python(f"editor.frame = {frame}")
        for shown in (frame, frame - 1, frame + 2):
            person.sees(frame) if shown == frame else person.go(shown)
            assert person.canvas.evaluate(PAINTED) == shown
            expect(person.find("position")).to_contain_text(f"frame {shown}")
    assert person.lab.python("print(editor.frame)") == "133"


def test_labels_by_key_outlive_the_kernel(person):
    given = f"{clips(0, 60, 120, 180)}, {KINDS}, by='scorer A'"
    person.open(given, at=29)
    person.mark("1", 5, 12)
    person.mark("2", 20, 22)
    person.press("u", "p")  # digging is taken back, and the other animal becomes the agent
    person.go(25)
    person.press("1")
    person.go(27)  # still running when it is confirmed
    expect(person.find("unconfirmed")).to_have_text("Unconfirmed edits")
    assert person.stored() == ({}, ())
    person.answer("Enter", "Saved 2 bouts")
    first = {SNIFF: [(5, 13)], BACK: [(25, 28)]}
    assert person.stored() == (first, ((0, 30),))

    person.sees(89)
    person.mark("2", 70, 75)
    person.press("s")
    person.sees(149)
    expect(person.find("unconfirmed")).to_have_text("Unconfirmed edits in 1 other place")
    person.answer("n", "Saved 0 bouts")
    person.sees(209)
    person.mark("2", 200, 205)  # never confirmed

    person.lab.restart()
    person.open(given, at=89)  # the first clip that is not scored
    assert person.stored() == (first, ((0, 30), (120, 150)))
    assert mf.label_history(person.root)["by"].tolist() == ["scorer A"] * 2


def test_the_mouse_draws_drags_splits_and_deletes(person):
    person.open(KINDS, at=0)
    person.drag(0, 20, 60)
    person.drag(0, 60, 80)  # its end
    person.drag(0, 50, 60)  # the whole bout
    person.drag(0, 50.5)
    person.page.click("[data-do=x]")
    person.drag(1, 100, 130)
    person.drag(1, 200, 220)
    person.drag(2, 100, 130)
    person.drag(2, 110.5)
    person.page.click("[data-do=delete]")
    for frame, key in ((10.5, "i"), (149.5, "o"), (None, "enter")):
        frame and person.drag(3, frame)
        person.page.click(f"[data-do={key}]")
    expect(person.note).to_contain_text("Saved 3 bouts")
    assert person.stored() == ({SNIFF: [(30, 50), (51, 90)], DIG: [(100, 130)]}, ((10, 150),))
    expect(person.find("unconfirmed")).to_be_visible()  # the bout outside the stretch

    person.answer("u", "taken back")
    assert person.stored() == ({}, ())
    person.page.get_by_label("only this pair").check()
    person.answer("Enter", "Saved 3 bouts")  # an undo loses no marks
    assert mf.load_dataset(person.root)[0].scored_for(Behavior(2, 1, "sniff")) == ()


def test_proposals_cost_one_key_and_no_slip_stores_a_label(person):
    bouts = {"video_id": 1, "agent_id": "mouse1", "target_id": "mouse2", "action": "sniff"}
    bouts |= {"start_frame": [0, 100, 230], "stop_frame": [10, 105, 240]}
    person.open(f"pd.DataFrame({bouts}), {KINDS}", at=39)
    expect(person.find("summary")).to_contain_text("Proposed")
    person.press("]", "]")
    # A second press, made just as the next clip appears.
    person.find("where").evaluate("""where => new MutationObserver((_, watcher) => {
        watcher.disconnect();
        const press = new KeyboardEvent("keydown", {key: "a", bubbles: true});
        setTimeout(() => where.dispatchEvent(press));
    }).observe(where, {childList: true})""")
    person.answer("a", "that key was ignored")
    person.sees(134)
    assert person.stored() == ({SNIFF: [(0, 10)]}, ((0, 40),))

    person.answer("Enter", "This drops 1 proposal")
    person.answer("Enter", "Saved 0 bouts")
    person.sees(239)
    person.press("b")
    person.sees(134)
    person.press("b")
    person.sees(39)
    person.answer("n", "This removes 1 marked bout")
    assert person.stored() == ({SNIFF: [(0, 10)]}, ((0, 40), (70, 135)))
    person.answer("n", "Saved 0 bouts")
    assert person.stored()[0] == {}


def test_labels_made_elsewhere_are_shown_and_not_overwritten(person):
    person.open(f"{clips(0)}, {KINDS}", at=29)
    person.mark("2", 20, 22)
    theirs = pd.DataFrame({"video_id": [1], "start_frame": 3, "stop_frame": 9})
    bout = theirs.assign(agent_id="mouse1", target_id="mouse2", action="sniff")
    mf.add_labels(person.root, bout, theirs, by="scorer B")
    person.answer("Enter", "changed elsewhere")
    person.answer("Enter", "Saved 2 bouts")
    assert person.stored() == ({SNIFF: [(3, 9)], DIG: [(20, 23)]}, ((0, 30),))


def test_names_that_hold_html_stay_text(person):
    person.open(f"{clips(0, reason=HTML)}", at=29)
    person.page.get_by_label("New action").fill(HTML)
    person.page.get_by_label("Kind of action").select_option("undirected")
    person.page.get_by_label("New action").press("Enter")
    expect(person.find("actions")).to_contain_text(HTML)
    person.mark("1", 3, 4)
    for part in ("where", "summary", "totals", "rows"):
        expect(person.find(part)).to_contain_text(HTML)
    person.press("b", "a", "d", "d")  # in Jupyter these add and delete cells
    person.answer("Enter", "Saved 1 bout")
    assert person.page.locator(".mf-player img").count() == 0
    assert person.stored()[0] == {f"mouse1,mouse2,{HTML}": [(3, 5)]}


def score_round(person, truth, folder):
    """Answer a round's clips with keys, as the simulator's bouts say."""
    table = read_clip_list(folder / "clips.csv", mf.load_dataset(person.root))
    chooser = person.page.get_by_label("Pair", exact=True)
    for place, (video_id, clip) in enumerate(zip(table["video_id"], clips_in(table), strict=True)):
        expect(person.find("where")).to_contain_text(f"Clip {place + 1} of {len(table)}")
        person.sees(clip.stop - 1)
        pairs = chooser.locator("option").all_text_contents()
        for behavior, spans in truth[video_id].items():
            agent, target, action = behavior.names
            for start, stop in common_spans(spans, [clip[:2]]) * clip.covers(behavior, False):
                wanted = agent if target == "self" else f"{agent} → {target}"
                index = [name.startswith(wanted) for name in pairs].index(True)
                person.press(
                    *"p" * ((index - chooser.evaluate("x => x.selectedIndex")) % len(pairs))
                )
                person.mark(str([*SIMULATED].index(action) + 1), start, stop - 1)
        if "Proposed" in person.find("summary").inner_text():
            person.answer("Enter", "This drops")
        person.answer("Enter", "Saved")
    expect(person.note).to_contain_text("That was the last clip")


@pytest.mark.slow
def test_three_rounds_from_no_labels(lab, tmp_path):
    simulated = mf.simulate_dataset(tmp_path / "known", test_videos_per_lab=0)
    truth = {
        v.video_id: {
            b: merge_spans(own)
            for b, own in v.by_behavior(v.bouts()).items()
            if b.action in SIMULATED
        }
        for v in simulated
    }
    rows = [
        {"lab_id": v.lab_id, "video_id": v.video_id, "frames_per_second": v.fps} for v in simulated
    ]
    write_dataset(root := tmp_path / "new", map(Recording, rows, (v.tracks() for v in simulated)))
    person, quick = (
        Person(lab, root),
        {"steps": 100, "model": {"width": 16, "depth": 2, "members": 1}},
    )
    person.open(f"actions={SIMULATED}, minutes=0.5, seconds=2, training={quick}", at=0)
    person.press("]", "]")
    for number in "123":
        person.find("train").click()
        expect(person.note).to_contain_text(f"Round {number} brings", timeout=180_000)
        score_round(person, truth, root / "train_rounds" / number)
    assert person.lab.python("print(editor.run is not None)") == "True"

    for video in mf.load_dataset(root):
        said = {} if (bouts := video.bouts()) is None else video.by_behavior(bouts)
        for behavior in video.looks_for:
            true = truth[video.video_id].get(behavior, [])
            assert said.get(behavior, []) == common_spans(true, video.scored_for(behavior))


def test_zones_and_a_length_are_drawn_saved_and_measured(person, film, tmp_path):
    # The film's 320 x 240 pixels are twice as wide as high, so the dataset's are 640 x 240.
    xy = np.zeros((240, 1, 1, 2), np.float32) + np.float32([200, 150])
    xy[120:, ..., 0] = 440
    xy += np.random.default_rng(0).random(xy.shape, np.float32)
    row = {"lab_id": "A", "frames_per_second": 30, "video_path": str(film), "pixel_aspect": 2}
    both = [Recording(row | {"video_id": k}, Tracks(xy + k, (1,), ("nose",))) for k in (1, 2)]
    videos, path, page = write_dataset(tmp_path / "wide", both), tmp_path / "zones.txt", person.page
    given = f"{str(videos.root)!r}, zones={str(path)!r}"

    def show(more=""):
        person.lab.command("notebook:clear-all-cell-outputs")
        person.lab.show(f"import mouse_feats as mf\nmf.view({given}{more})")
        person.sees(0)

    def on_page(x, y):
        box = person.canvas.bounding_box()
        return box["x"] + box["width"] * x / 640, box["y"] + box["height"] * y / 240

    def drag(start, stop):
        page.mouse.move(*on_page(*start))
        page.mouse.down()
        page.mouse.move(*on_page(*stop), steps=2)
        page.mouse.up()

    def enter(text, note):
        page.keyboard.type(f"{text}\n")
        expect(person.note).to_contain_text(note)

    def pick(shape):
        page.get_by_role("button", name=shape, exact=True).click()

    show()
    pick("Arena")
    drag((20, 20), (620, 220))
    pick("Polygon")
    for corner in ((150, 100), (250, 100), (200, 200), (150, 100)):
        page.mouse.click(*on_page(*corner))
    enter("<i>nest", "all videos: <i>nest: polygon")
    pick("Length")
    drag((100, 30), (500, 30))
    enter("40", "40 cm")
    pick("Circle")
    page.get_by_label("Applies to").select_option("own")
    fingers = page.context.new_cdp_session(page)
    for kind, places in (("Start", [400]), ("Move", [415]), ("Move", [430]), ("End", [])):
        points = [dict(zip("xy", on_page(x, 150), strict=True)) for x in places]
        fingers.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    expect(person.note).to_contain_text("for video 1: circle1")
    enter("<i>nest,", "Not saved")
    page.get_by_label("Name").select_text()
    enter("cup", "for video 1: cup")
    drag((400, 150), (440, 150))
    expect(person.note).to_contain_text(re.compile("circle 4[34]"))
    page.get_by_label("Zone", exact=True).select_option(label="arena")
    pick("Delete")
    expect(person.note).to_contain_text("Deleted")

    nest, _, cup = read_zones(path)
    np.testing.assert_allclose(nest.points, [(150, 100), (250, 100), (200, 200)], atol=1)
    np.testing.assert_allclose([*cup.points[0], cup.size], [440, 150, 30], atol=1.5)
    animals = mf.measure(videos, zones=path, progress=False).animals
    np.testing.assert_allclose(animals["px_per_cm"], 10, atol=0.05)
    np.testing.assert_allclose(
        animals[["in_<i>nest_s", "in_cup_s"]], [[4, 4], [4, np.nan]], atol=0.3
    )

    show(f", bouts=mf.measure({given}, progress=False).bouts")
    expect(person.find("timeline")).to_contain_text("in_cup")
    expect(person.find("zones text")).to_have_text(["<i>nest", "cup", "40 cm"])
    person.find("play").click()
    expect(person.canvas).to_have_attribute("data-frame", re.compile(r"\d\d"))
    page.get_by_label("Video", exact=True).select_option("2")
    expect(person.find("zones text")).to_have_text(["<i>nest", "40 cm"])

    # With no film, the picture is the tracks' 2200 to 2441 with 8% around, shrunk to the window.
    row = {"lab_id": "A", "video_id": 1, "frames_per_second": 30}
    write_dataset(
        tmp_path / "bare", [Recording(row, Tracks(xy[..., [0, 0]] + 2000, (1,), ("nose",)))]
    )
    given = f"{str(tmp_path / 'bare')!r}, zones={str(path := tmp_path / 'new' / 'zones.txt')!r}"
    show()
    pick("Circle")
    drag((160, 60), (200, 60))
    expect(person.note).to_contain_text("Saved")
    np.testing.assert_allclose(read_zones(path)[0].points, [(2250.6, 2250.6)], atol=1)
