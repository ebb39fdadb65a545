#!/usr/bin/env bash
# Every check, cheapest first; `--all` adds the slow cells and tests. Changes no tracked file.
set -euo pipefail
flags="" marks="not slow"
if [[ ${1:-} == --all ]]; then flags="slow" marks=""; fi

python tools/nb.py check
ruff check .
ruff format --check .
DENO_NO_UPDATE_CHECK=1 deno lint --quiet --rules-include=no-undef,no-eval,eqeqeq mouse_feats/*/assets
djlint --lint mouse_feats/review/assets
python tools/lint_css.py mouse_feats/*/assets/*.css
mypy
lint-imports
python tools/nb.py test --flags "$flags"
pytest -n 2 --dist worksteal -m "$marks"
