PYTHON ?= python3
PIP := .venv/bin/python -m pip install --quiet --constraint requirements.lock
TRITON := 3.9.0
NEWEST := 3.14
OLDEST := $(shell sed -n 's/^min_python = //p' settings.ini)
ENVS ?= .envs
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo notebook test test-all test-newest test-oldest docs lock

demo: .venv/.run
	.venv/bin/mouse-feats demo --out demo

notebook: .venv/.notebook
	[ -e demo/run/run.json ] || .venv/bin/mouse-feats demo --out demo
	.venv/bin/mouse-feats annotate demo/data --split test --run demo/run

test: .venv/.dev
	tools/check.sh

test-all: .venv/.heavy .venv/.triton-$(TRITON)
	tools/check.sh --all
	$(MAKE) test-newest test-oldest

# What a plain install gives: the newest Python for which all our dependencies have wheels, their
# newest versions, and no lock.
test-newest: $(ENVS)/python$(NEWEST)/bin/python | .venv/bin/uv
	$(call test_in,$(abspath $(<D)),--upgrade)

# The lower bounds in settings.ini, each as an exact version, so that a false one cannot install.
test-oldest: $(ENVS)/python$(OLDEST)/bin/python | .venv/bin/uv
	grep -E '^[a-z_]*requirements =' settings.ini | grep -oE '[^ ]+>=[^ ]+' | sed 's/>=/==/' > $(ENVS)/oldest.txt
	$(call test_in,$(abspath $(<D)),--constraint $(ENVS)/oldest.txt)

# Install the package and its extras, with the options $(2), beside the Python in the folder $(1).
define test_in
.venv/bin/uv pip install --quiet --compile-bytecode --python $(1)/python $(2) --editable '.[bench,browser,excel,lightning,notebook,nwb,sleap]' pytest pytest-xdist hypothesis ipykernel nwbinspector pdfminer.six websocket-client
PATH="$(1):$$PATH" python -m pytest -n 2 --dist loadfile -m "not slow"
$(1)/mouse-feats demo --out $(1)/../demo
endef

# The site shows each notebook's source and stored outputs, and runs nothing: see skip_procs in
# settings.ini. nbdev_docs would write its own README.md, and install a missing Quarto with sudo.
docs: .venv/.dev
	@command -v quarto >/dev/null || { echo "make docs needs Quarto on the PATH: see https://quarto.org" >&2; exit 1; }
	rm -rf _proc
	nbdev_proc_nbs
	python tools/site_pages.py _proc
	quarto render _proc
	rm -rf _docs
	mv _proc/_docs _docs

# Pin what .venv holds now. The build tag of torch is dropped, so each machine takes its own build.
lock: .venv/.heavy | .venv/bin/uv
	.venv/bin/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/bin/uv: | .venv/bin/python
	$(PIP) uv

# uv finds or downloads a Python. Where there is micromamba, the Python comes from conda-forge.
$(ENVS)/python%/bin/python: | .venv/bin/uv
	if command -v micromamba >/dev/null; \
	then micromamba create --quiet --yes --prefix $(abspath $(ENVS))/python$* --channel conda-forge python=$*; \
	else .venv/bin/uv venv --python $* $(ENVS)/python$*; fi

.venv/.run: settings.ini requirements.lock | .venv/bin/python
	$(PIP) --editable .
	touch $@

.venv/.notebook: settings.ini requirements.lock | .venv/bin/python
	$(PIP) --editable '.[notebook]'
	touch $@ .venv/.run

.venv/.dev: settings.ini requirements.lock | .venv/bin/python
	$(PIP) --editable '.[dev,bench,browser,excel,notebook,nwb,sleap]'
	touch $@ .venv/.run .venv/.notebook

.venv/.heavy: .venv/.dev
	$(PIP) --editable '.[lightning]'
	touch $@

# Triton gets a folder of its own, since torch behaves differently where it can be imported.
# It has wheels only for Linux; elsewhere its tests skip.
.venv/.triton-$(TRITON): | .venv/bin/python
	[ "$$(uname)" != Linux ] || $(PIP) --no-deps --upgrade --target .venv/triton triton==$(TRITON)
	touch $@
