# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := -m pip install --quiet --only-binary :all: --constraint constraints.txt
INSTALL := $(BIN)/python $(PIP_INSTALL)
EXTRAS := dask,mujoco,onnx,render,tune
# SBX does not install on Python 3.15. experiments/algorithms.py runs it in this environment.
SBX_PYTHON ?= python3.14
SBX_VENV := $(VENV)/sbx
# d3rlpy pins an old Gymnasium, and needs h5py, which has no wheel for Python 3.15.
D3RLPY_VENV := $(VENV)/d3rlpy

.PHONY: demo test lint install dev bench check-install

demo: install
	$(BIN)/klr demo

test: dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --dist worksteal

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install: dev
	.ci/check-install $(BIN)/python

install: $(VENV)/.install
dev: $(VENV)/.dev
bench: $(VENV)/.bench $(SBX_VENV)/.install $(D3RLPY_VENV)/.install

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Python 3.15 or newer is needed: make PYTHON=python3.15")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.install: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.install
	$(INSTALL) --editable '.[$(EXTRAS)]' --group dev
	$(INSTALL) --no-deps --group zoo
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) --editable '.[mujoco]' --group bench
	$(INSTALL) --no-deps minatar popgym
	touch $@

$(SBX_VENV)/.install: pyproject.toml constraints.txt | $(BIN)/python
	$(SBX_PYTHON) -m venv $(SBX_VENV)
	$(SBX_VENV)/bin/python $(PIP_INSTALL) --ignore-requires-python --editable '.[mujoco]' --group sbx
	touch $@

$(D3RLPY_VENV)/.install: | $(BIN)/python
	$(SBX_PYTHON) -m venv $(D3RLPY_VENV)
	$(D3RLPY_VENV)/bin/python -m pip install --quiet d3rlpy
	touch $@
