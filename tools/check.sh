#!/usr/bin/env bash
# Every check, cheapest first; `--all` adds the slow cells and tests. Changes no tracked file.
set -euo pipefail
flags="" marks="not slow"
if [[ ${1:-} == --all ]]; then flags="slow" marks=""; fi

python tools/nb.py check
ruff check .
ruff format --check .
mypy
lint-imports
python tools/nb.py test --flags "$flags"
pytest -n 2 --dist loadfile -m "$marks"
