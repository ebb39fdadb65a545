"""Finding, following, printing and passing on a report with real-looking names, in two browsers."""

import base64
import io
import json
import math
import shutil
import time

import pytest
from firefox import Tab, firefox
from pdfminer.converter import PDFPageAggregator
from pdfminer.layout import LTChar, LTContainer
from pdfminer.pdfinterp import PDFPageInterpreter, PDFResourceManager
from pdfminer.pdfpage import PDFPage

from mouse_feats.data.simulate import simulate_recording
from mouse_feats.data.writer import write_dataset
from mouse_feats.review.report import report

STEM = "2024-03-14_cohort2_resident_intruder_cage"
VIDEOS = [f"{STEM}{cage}_topview" for cage in (1, 2, 3, 10, 11, 12)]
GROUPS = ["treated", "untreated", "non-treated"] * 2


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A report of simulated videos, and the address of a copy of its page that was sent alone."""
    home = tmp_path_factory.mktemp("page")
    recordings = [
        simulate_recording(
            seed=k,
            seconds=20,
            video_id=k,
            video_name=name,
            mouse1_name="red",
            mouse2_name="green" if k < 4 else "=female",
            treatment=group,
        )
        for k, (name, group) in enumerate(zip(VIDEOS, GROUPS, strict=True))
    ]
    videos = write_dataset(home / "data", recordings, "test")
    bouts = videos.bouts().eval("start_frame = start_frame + 2").query("start_frame < stop_frame")
    written = report(videos, bouts, home / "r.html", compare="treatment")
    (home / "sent").mkdir()
    return written, shutil.copyfile(written.page, home / "sent/r.html").as_uri()


@pytest.fixture(scope="module")
def in_firefox(tmp_path_factory):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("no Firefox on the PATH")
    with firefox(program, profile := tmp_path_factory.mktemp("firefox")) as tab:
        tab.downloads = profile / "downloads"
        yield tab


@pytest.fixture
def in_chromium(browser, tmp_path):
    with browser.new_context() as context:
        tab, problems = context.new_page(), []
        tab.on("pageerror", lambda error: problems.append(error))
        tab.downloads = tmp_path
        yield tab
    assert problems == []


@pytest.fixture(params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def tab(request, made):
    tab = request.getfixturevalue(f"in_{request.param}")
    tab.set_viewport_size({"width": 1280, "height": 900})
    tab.goto("about:blank")
    tab.goto(made[1])
    return tab


def each(tab, selector, value="node.textContent"):
    nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
    return tab.evaluate(f"{nodes}.map(node => {value})")


def soon(check):
    assert any(check() or time.sleep(0.05) for _ in range(200))


def found(tab, table, text):
    """How many rows the filter `text` leaves."""
    tab.fill(f"[data-table={table}] input", text)
    (count,) = each(tab, f"[data-table={table}] .count")
    return 0 if count == "No row matches" else int(count.split()[-1].replace(",", ""))


def test_the_filter_takes_whole_words_and_directions(made, tab):
    animals, pairs = made[0].tables["animals"], made[0].tables["pairs"]
    group, video, name = animals["group"], animals["video_name"], animals["name"]
    for text, rows in {
        "Treated": group == "treated",
        "untr": group == "untreated",
        "cage1": video == VIDEOS[0],
        "cag": video.notna(),
        "female": name.str.contains("female"),
        "red cage10": (name == "red") & (video == VIDEOS[3]),
    }.items():
        assert found(tab, "animals", text) == rows.sum() > 0, text
    for text in ("male", "untr ", "(["):
        assert found(tab, "animals", text) == 0, text

    agent, target, one_way = pairs["agent_name"], pairs["target_name"], pairs["directed"]
    forth = one_way & (agent == "red") & (target == "green")
    action = pairs.loc[forth, "action"].iloc[0]
    for text, rows in {
        "red → green": forth,
        "red->gr": forth,
        f"{action} red → green": forth & (pairs["action"] == action),
        "green →": one_way & (agent == "green"),
        "→ green": one_way & (target == "green"),
        "green red": (agent == "green") | (target == "green"),
    }.items():
        assert found(tab, "pairs", text) == rows.sum() > 0, text


def drawn(tab):
    """The video that is drawn, which the chooser must name too."""
    (chosen,) = each(tab, "#video", "node.value")
    assert each(tab, "#drawn") == [chosen]
    return chosen.split(",")[0], each(tab, "#ethogram [data-kind=bout]", "node.getAttribute('d')")


def test_back_returns_from_a_video_to_its_row(made, tab):
    link = "[data-table=animals] tbody tr:nth-child(2) button"
    first = drawn(tab)
    tab.click("nav [href='#animals']")
    found(tab, "animals", "cage11")
    rows = each(tab, "[data-table=animals] tbody tr")
    tab.click(link)
    second = drawn(tab)
    assert (first[0], second[0]) == (VIDEOS[0], VIDEOS[4])
    assert first[1] != second[1]
    assert each(tab, "#ethogram .mf-rows", "node === document.activeElement") == [True]
    assert 0 < each(tab, "#drawn", "node.getBoundingClientRect().top")[0] < 900

    tab.go_back()
    soon(lambda: each(tab, link, "node === document.activeElement") == [True])
    soon(lambda: 0 < each(tab, link, "node.getBoundingClientRect().top")[0] < 900)
    assert drawn(tab) == first
    tab.go_forward()
    soon(lambda: drawn(tab) == second)

    tab.click("#next")
    third = drawn(tab)
    tab.goto((made[0].folder / "report.json").as_uri())
    for come_back in (tab.go_back, tab.reload):
        come_back()
        soon(lambda: each(tab, "[data-table=animals] tbody tr") == rows)
        assert each(tab, "[data-table=animals] input", "node.value") == ["cage11"]
        assert drawn(tab) == third != second


@pytest.mark.parametrize("width", [1280, 400])
def test_names_are_whole_and_beside_their_values(tab, width):
    tab.set_viewport_size({"width": width, "height": 900})
    cut = "node.scrollWidth > node.clientWidth + 1 ? node.textContent : ''"
    soon(lambda: not any(each(tab, "html, .scroll, td, #drawn, .mf-row > :is(b, span)", cut)))
    assert VIDEOS[0] in each(tab, "[data-table=animals] td")
    label = "getComputedStyle(node, '::before').content"
    (heading,) = each(tab, "[data-table=animals] tbody tr:first-child td:last-child", label)
    assert (heading != "none") == (width == 400)


def drawn_pages(pdf):
    """Each page's content in the order in which it was drawn."""
    device = PDFPageAggregator(fonts := PDFResourceManager())
    for page in PDFPage.get_pages(io.BytesIO(pdf)):
        PDFPageInterpreter(fonts, device).process_page(page)
        yield device.get_result()


def letters(part):
    if isinstance(part, LTChar):
        yield part
    elif isinstance(part, LTContainer):
        for child in part:
            yield from letters(child)


def test_print_has_headings_says_what_is_left_out_and_can_be_read(made, tab):
    matching = found(tab, "bins", "red")
    if isinstance(tab, Tab):
        pdf = base64.b64decode(tab.do("print", page={"width": 21, "height": 29.7})["data"])
    else:
        pdf = tab.pdf(format="A4")
    pages = [[*letters(page)] for page in drawn_pages(pdf)]
    texts = ["".join("".join(one.get_text() for one in page).split()) for page in pages]

    assert matching > 120
    said = f"rows1to50ofthe{matching}thatmatch“red”,outof{len(made[0].tables['bins']):,}"
    assert any(said in text for text in texts)
    headed = [text for text in texts if "topviewredtreated" in text]
    assert len(headed) > len(
        ["animals", "bins", "transitions"]
    )  # so a table runs on to another sheet
    assert all("VideoAnimalGroup" in text for text in headed)
    upright = [
        one for page in pages for one in page if math.isclose(one.matrix[1], 0, abs_tol=1e-6)
    ]
    assert any("Timeintrial(s)" in text for text in texts)  # so the plots' text is measured too
    assert min(one.size for one in upright) >= 6
    soon(lambda: len(each(tab, "[data-table=bins] tbody tr")) == 12)


def test_a_page_sent_alone_gives_whole_tables_and_figures(made, tab):
    found(tab, "animals", "cage10")
    pdfs = [made[0].page.parent / a for a in each(tab, "figcaption a", "node.getAttribute('href')")]
    assert sorted(pdfs) == sorted(made[0].figures.glob("*.pdf"))
    table, figure = made[0].folder / "animals.csv", pdfs[0].with_suffix(".svg")
    assert b",'=female," in table.read_bytes()
    for button, file in {"[data-table=animals] .csv": table, "button.svg": figure}.items():
        if isinstance(tab, Tab):
            tab.click(button)
        else:
            with tab.expect_download() as download:
                tab.locator(button).first.click()
            download.value.save_as(tab.downloads / download.value.suggested_filename)
        saved, whole = tab.downloads / file.name, file.read_bytes()
        soon(lambda saved=saved, whole=whole: saved.exists() and saved.read_bytes() == whole)


def test_scores_are_explained_and_have_their_n(made, tab):
    each_video = made[0].tables["video_scores"].groupby("action")["true_bouts"]
    rows = each(tab, "[data-table=scores] tbody tr", "[...node.cells].map(c => c.textContent)")
    sizes = {action: [str(len(bouts)), str(bouts.sum())] for action, bouts in each_video}
    assert {row[1]: row[2:4] for row in rows} == sizes
    remarks = " ".join(each(tab, ".remark"))
    assert all(term in remarks for term in ("F1 is", "Time r is", "count bias say", "counts once"))
