PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
NATIVE := $(wildcard model/kernels/csrc/* collectives/*.cpp)

.PHONY: setup serve lint test bench

setup: $(READY)

$(READY): pyproject.toml setup.py $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

serve: $(READY)
	exec $(BIN)/lockstep serve --ranks 2 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test: lint
	$(BIN)/pytest $(ARGS)

bench: $(READY)
	$(BIN)/lockstep bench $(ARGS)
