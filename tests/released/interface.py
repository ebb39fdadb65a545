"""The public names, arguments and flags, as facts that must go on holding.

`python tests/released/interface.py` adds today's facts to interface.json. It never takes one out.
"""

import argparse
import importlib
import inspect
import json
from pathlib import Path

from pydantic import BaseModel

from mouse_feats.cli import build_parser
from mouse_feats.formats.options import ImportConfig
from mouse_feats.formats.shards import ShardLayout

PINNED = Path(__file__).with_suffix(".json")
PACKAGES = [
    "mouse_feats",
    *(f"mouse_feats.{p}" for p in ("batching", "lookup", "training", "video")),
]
# What the guides import from further down.
TAUGHT = {
    "bench.seeker": "bench_seeker",
    "formats.catalog": "format_table",
    "formats.shards": "ShardLayout",
    "seeker.examples": "fixed_queries scene_example",
    "seeker.overlay": "film_strip",
    "seeker.train": "train_seeker",
    "review.study": "load_study",
    "review.measures": "animal_table pair_table video_table",
    "review.groups": "compare_groups unit_table",
    "review.errors": "confusion_table disagreement_table uncertain_table",
    "review.plots": "plot_animals plot_effects plot_scores plot_time_course plot_pairs "
    "plot_confusions",
    "review.clips": "read_clips",
}
TAKES = {int: ["whole numbers"], float: ["whole numbers", "fractions"]}
# Of these, only the making and the methods named here are promised.
ONLY = {
    "Seeker": ["forward"],
    "SeekerPipeline": [],
    "SimilarityIndex": ["search", "matrices", "close"],
}


def arguments(function):
    facts, required = [], []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            facts.append("*" if each.kind == each.VAR_POSITIONAL else "**")
            continue
        facts.append(each.name if each.kind == each.KEYWORD_ONLY else f"{place} {each.name}")
        if each.default is each.empty:
            required.append(each.name)
        elif isinstance(each.default, bool | int | float | str | tuple | None):
            facts.append(f"{each.name}={each.default!r}")
    return [*facts, f"requires({' '.join(required)})"]


def settings(config, prefix=""):
    """Defaults of settings are left free, so that a later release can train better."""
    for name, field in config.model_fields.items():
        yield prefix + name
        if inspect.isclass(field.annotation) and issubclass(field.annotation, BaseModel):
            yield from settings(field.annotation, f"{prefix}{name}.")


def members(name, kind):
    if issubclass(kind, BaseModel):
        yield name, [*settings(kind)]
        return
    ours = [base for base in kind.__mro__[::-1] if base.__module__.startswith("mouse_feats")]
    found = {key: value for base in ours for key, value in vars(base).items()}
    yield name, arguments(kind) if "__init__" in found else []
    for key, value in found.items():
        if key.startswith("_") or key not in ONLY.get(name, [key]):
            continue
        method = getattr(kind, key)
        yield f"{name}.{key}", arguments(method) if inspect.isroutine(method) and value else []


def names():
    seen = {}
    for package in map(importlib.import_module, PACKAGES):
        yield package.__name__, dir(package)
        for name in dir(package):
            thing = getattr(package, name)
            if inspect.ismodule(thing) or seen.setdefault(id(thing), package) is not package:
                continue
            if inspect.isclass(thing):
                yield from members(name, thing)
            elif callable(thing):
                yield name, arguments(thing)
    for module, taught in TAUGHT.items():
        found = vars(importlib.import_module(f"mouse_feats.{module}"))
        for name in taught.split():
            thing = found[name]
            yield f"{module}.{name}", [] if inspect.isclass(thing) else arguments(thing)
    yield "ShardLayout.read", arguments(ShardLayout.read)
    yield "ShardLayout", [*ShardLayout.__annotations__]


def flags(parser):
    facts, required, place = [], [], 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
            continue
        count = "" if action.nargs is None else f"[{action.nargs}]"
        spellings = action.option_strings or [f"{(place := place + 1)}:{action.dest}"]
        for flag in spellings:
            facts += [flag + count, *(f"{flag}={choice}" for choice in action.choices or ())]
            facts += [f"{flag} takes {kind}" for kind in TAKES.get(action.type, ())]
            if action.default not in (None, argparse.SUPPRESS):
                facts.append(f"{flag} is {action.default!r} by default")
        required += spellings[-1:] * (action.required and action.nargs != "*")
    yield parser.prog, [*facts, f"requires({' '.join(sorted(required))})"]


def offered():
    keywords = "import_files(**)", [*settings(ImportConfig)]
    return dict([*names(), keywords, *flags(build_parser())])


def pinned():
    return json.loads(PINNED.read_text()) if PINNED.exists() else {}


def holds(fact, facts):
    """A demand holds if no more is demanded, and "one or more" if any number will do."""
    if not fact.startswith("requires("):
        return fact in facts or fact.replace("[+]", "[*]") in facts
    demands = ({*each[9:-1].split()} for each in facts if each.startswith("requires("))
    return any(demand <= {*fact[9:-1].split()} for demand in demands)


def lacking(wanted, held):
    """What of `wanted` is not in `held`."""
    return {
        name: lost
        for name, facts in wanted.items()
        if (lost := [f for f in facts if not holds(f, held.get(name, ()))]) or name not in held
    }


if __name__ == "__main__":
    every = pinned()
    for name, facts in lacking(offered(), every).items():
        every[name] = every.get(name, []) + facts
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in sorted(every.items()))
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
