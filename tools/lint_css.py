"""Fail on CSS that a browser would drop in silence: bad syntax, or a variable that is never set."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from tinycss2 import parse_blocks_contents


def faults(css: str | list) -> Iterator[str]:
    for node in parse_blocks_contents(css):
        if node.type == "error":
            yield f"line {node.source_line}: {node.message}"
        elif node.type == "declaration" and any(token == ":" for token in node.value):
            yield f"line {node.source_line}: no semicolon after {node.name}"
        elif getattr(node, "content", None):
            yield from faults(node.content)


found = []
for path in map(Path, sys.argv[1:]):
    css = path.read_text(encoding="utf-8")
    unset = {*re.findall(r"var\((--[\w-]+)\)", css)} - {*re.findall(r"(--[\w-]+):", css)}
    found += [f"{path}, {fault}" for fault in faults(css)]
    found += [f"{path}: {name} is never set" for name in sorted(unset)]
sys.exit("\n".join(found) or None)
