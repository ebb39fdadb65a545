PYTHON ?= python3
PIP := .venv/bin/python -m pip install --quiet --constraint requirements.lock
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test test-all lock

demo: .venv/.run
	.venv/bin/mouse-feats demo --out demo

test: .venv/.dev
	tools/check.sh

test-all: .venv/.dev
	tools/check.sh --all

# Pin what .venv holds now. The build tag of torch is dropped, so each machine takes its own build.
lock: .venv/.dev
	.venv/bin/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.run: settings.ini requirements.lock | .venv/bin/python
	$(PIP) --editable .
	touch $@

.venv/.dev: settings.ini requirements.lock | .venv/bin/python
	$(PIP) --editable '.[dev]'
	touch $@ .venv/.run
