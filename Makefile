PYTHON ?= python3
PIP := .venv/bin/python -m pip install --quiet --constraint requirements.lock
TRITON := 3.9.0
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test test-all docs lock

demo: .venv/.run
	.venv/bin/mouse-feats demo --out demo

test: .venv/.dev
	tools/check.sh

test-all: .venv/.heavy .venv/.triton-$(TRITON)
	tools/check.sh --all

# The site shows each notebook's source and stored outputs, and runs nothing: see skip_procs in
# settings.ini. nbdev_docs would write its own README.md, and install a missing Quarto with sudo.
docs: .venv/.dev
	@command -v quarto >/dev/null || { echo "make docs needs Quarto on the PATH: see https://quarto.org" >&2; exit 1; }
	rm -rf _proc
	nbdev_proc_nbs
	quarto render _proc
	rm -rf _docs
	mv _proc/_docs _docs

# Pin what .venv holds now. The build tag of torch is dropped, so each machine takes its own build.
lock: .venv/.heavy
	.venv/bin/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.run: settings.ini requirements.lock | .venv/bin/python
	$(PIP) --editable .
	touch $@

.venv/.dev: settings.ini requirements.lock | .venv/bin/python
	$(PIP) --editable '.[dev,bench,excel,sleap]'
	touch $@ .venv/.run

.venv/.heavy: .venv/.dev
	$(PIP) --editable '.[lightning,browser]'
	touch $@

# Triton gets a folder of its own, since torch behaves differently where it can be imported.
# It has wheels only for Linux; elsewhere its tests skip.
.venv/.triton-$(TRITON): | .venv/bin/python
	[ "$$(uname)" != Linux ] || $(PIP) --no-deps --upgrade --target .venv/triton triton==$(TRITON)
	touch $@
