"""Every link from one notebook to another leads somewhere."""

import json
import re
from pathlib import Path

NBS = Path(__file__).parents[1] / "nbs"


def test_links_between_notebooks_lead_somewhere():
    links = [
        (path, link)
        for path in NBS.rglob("[!.]*.ipynb")
        if ".ipynb_checkpoints" not in path.parts
        for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]
        for link in re.findall(r"\]\(([\w./]+\.ipynb)", "".join(cell["source"]))
    ]
    assert len(links) > 50
    assert [(path.name, link) for path, link in links if not (path.parent / link).is_file()] == []


def test_a_tutorial_copied_alone_keeps_its_pictures():
    pictures = [
        (link, [f"attachment:{name}" for name in cell.get("attachments", {})])
        for path in NBS.glob("tutorials/*.ipynb")
        for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]
        for link in re.findall(r"!\[.*?\]\((.*?)\)", "".join(cell["source"]))
    ]
    assert pictures
    assert [link for link, attached in pictures if link not in attached] == []
