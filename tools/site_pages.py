"""Finish the folder of pages that nbdev has prepared for Quarto.

This adds an API page for each task of `help(mf)`. Each name gets its signature, its docstring, and
an example: a cell that CI runs, with its output.
"""

import ast
import dataclasses
import inspect
import json
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mouse_feats as mf
from mouse_feats.cli import reference
from mouse_feats.core.config import Config

NBS = Path(__file__).parents[1] / "nbs"
NO_EXAMPLE = re.compile(r"^#\| *(export|hide|slow|gpu|eval: false|echo: false)|^%%", re.MULTILINE)


class Example(NamedTuple):
    rank: tuple[int, ...]
    notebook: Path
    title: str
    cell: dict[str, Any]


def notebooks() -> list[Path]:
    return sorted([*NBS.glob("[!.]*.ipynb"), *NBS.glob("[!.]*/[!.]*.ipynb")])


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def public(name: str) -> Any:
    found = getattr(mf, name)
    return getattr(found, name) if inspect.ismodule(found) else found  # `batching` is both


def uses(source: str, bare: set[str]) -> Iterator[tuple[str, bool]]:
    """The public names in a cell, as `mf.name` or as one of `bare`, and whether each is called."""
    nodes = list(ast.walk(ast.parse(re.sub(r"(?m)^[%!].*", "", source))))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    for node in nodes:
        if isinstance(node, ast.Name) and node.id in bare:
            yield node.id, node in called
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "mf":
            yield node.attr, node in called


def examples() -> dict[str, Example]:
    """Each name's best cell: one that calls it, is short, is in the manual, and shows a result."""
    homes, found = defaultdict(set), defaultdict(list)
    for name in mf.__all__:
        homes[public(name).__module__.removeprefix("mouse_feats.")].add(name)
    for path in notebooks():
        cells = read(path)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells)
        imports = re.findall(r"from mouse_feats\S* import (\([^)]*|.*)", text)
        module = re.search(r"#\| default_exp (\S+)", text)
        own = homes[module[1]] if module else set()
        bare = own | set(re.findall(r"\w+", " ".join(imports))) & set(mf.__all__)
        for cell in cells:
            source = "".join(cell["source"])
            if cell["cell_type"] == "code" and not NO_EXAMPLE.search(source):
                for name, called in uses(source, bare):
                    aside = bool(module) and name not in own
                    poor = aside or source.count("\n") > 14 or "ExceptionExpected" in source
                    rank = not called, poor, bool(module), not cell["outputs"], len(source)
                    title = text.partition("\n")[0].lstrip("# ")
                    found[name].append(Example(rank, path.relative_to(NBS), title, cell))
    for name in mf.__all__:  # another name for the same thing may share its example
        found[name] = found[name] or found[public(name).__name__]
    return {name: min(cells, key=lambda one: one.rank) for name, cells in found.items() if cells}


def signature(name: str, thing: Any) -> str:
    """As the source has it, whose aliases are shorter than the types that they stand for."""
    function = inspect.unwrap(thing.__init__ if inspect.isclass(thing) else thing)
    typed, returns = {}, None
    if dataclasses.is_dataclass(thing):
        fields = ast.parse(inspect.getsource(thing)).body[0].body
        typed = {one.target.id: one.annotation for one in fields if isinstance(one, ast.AnnAssign)}
    elif inspect.isfunction(function):  # an exception's is not
        written = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        typed = {a.arg: a.annotation for a in ast.walk(written.args) if isinstance(a, ast.arg)}
        returns = written.returns
    parts = []
    for one in inspect.signature(function).parameters.values():
        if one.kind == one.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if one.name not in ("self", "cls"):
            head = str(one.replace(annotation=one.empty, default=one.empty))
            kind = f": {ast.unparse(typed[one.name])}" if typed.get(one.name) else ""
            default = getattr(one.default, "__name__", repr(one.default))
            parts.append(head + kind + f" = {default}" * (one.default is not one.empty))
    tail = f" -> {ast.unparse(returns)}" if returns and not inspect.isclass(thing) else ""
    line = f"mf.{name}({', '.join(parts)}){tail}"
    rows = "".join(f"    {part},\n" for part in parts)
    return line if len(line) < 80 else f"mf.{name}(\n{rows}){tail}"


def members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        if not name.startswith("_") and inspect.isfunction(member) and member.__doc__:
            arguments = ", ".join(list(inspect.signature(member).parameters)[1:])
            yield f"- `{name}({arguments})`: {' '.join(member.__doc__.split())}"
        elif not name.startswith("_") and isinstance(member, property) and member.__doc__:
            yield f"- `{name}`: {' '.join(member.__doc__.split())}"


def markdown(*blocks: str) -> dict[str, Any]:
    return {"cell_type": "markdown", "metadata": {}, "source": ["\n\n".join(blocks)]}


def section(name: str, example: Example) -> list[dict[str, Any]]:
    thing, more = public(name), ""
    if inspect.isclass(thing):
        config = issubclass(thing, Config)
        more = reference.settings(thing) if config else "\n".join(members(thing))
    source = [line for line in example.cell["source"] if not line.startswith("#|")]
    return [
        markdown(
            f"## {name}",
            f"```python\n{signature(name, thing)}\n```",
            f"Another name for `{thing.__name__}`." * (thing.__name__ != name),
            inspect.getdoc(thing),
            more,
            f"**Example,** from [{example.title}](../{example.notebook.as_posix()}):",
        ),
        {**example.cell, "source": source, "id": name},
    ]


def page(title: str, cells: list[dict[str, Any]]) -> str:
    head = {"cell_type": "raw", "metadata": {}, "source": [f'---\ntitle: "{title}"\n---']}
    kernel = {"kernelspec": {"display_name": "python3", "language": "python", "name": "python3"}}
    return json.dumps(
        {"cells": [head, *cells], "metadata": kernel, "nbformat": 4, "nbformat_minor": 4}
    )


def write_pages(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    best, index = examples(), ["These are the names of `import mouse_feats as mf`, by task."]
    for number, (task, homes) in enumerate(mf._TASKS.items(), 1):
        names = " ".join(homes.values()).split()
        file = f"{number:02}_{'_'.join(re.findall('[a-z]+', task.lower()))}.ipynb"
        cells = [cell for name in names for cell in section(name, best[name])]
        (folder / file).write_text(page(task, cells), encoding="utf-8")
        links = ", ".join(f"[`{name}`]({file}#{name.lower()})" for name in names)
        index.append(f"**{task}**\n: {links}")
    (folder / "00_index.ipynb").write_text(page("All names", [markdown(*index)]), encoding="utf-8")


def restore_opening(source: Path, prepared: Path) -> None:
    """nbdev keeps only the title and the quotation of a first cell. Put back what follows them."""
    first = "".join(read(source)["cells"][0]["source"])
    if opening := re.fullmatch(r"# [^\n]+\n+(?:>[^\n]*\n*)*+(\S.*)", first, re.DOTALL):
        content = read(prepared)
        content["cells"].insert(1, markdown(opening[1]))
        prepared.write_text(json.dumps(content), encoding="utf-8")


if __name__ == "__main__":
    site = Path(sys.argv[1])
    write_pages(site / "api")
    for notebook in notebooks():
        restore_opening(notebook, site / notebook.relative_to(NBS))
