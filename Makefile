PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
TOOLS := $(VENV)/tools
STAND_IN := $(VENV)/cuda/stand-in/libcuda.so.1
NATIVE := $(wildcard model/kernels/cpu/csrc/* collectives/transports/*.cpp)
GPUS := $(shell nvidia-smi -L 2>/dev/null | grep -c ^GPU)
# PyPI's torch is a CUDA build. On a GPU machine `===` also passes over any local +cpu build.
TORCH ?= $(if $(filter 0,$(GPUS)),torch==2.13.0,torch===2.13.0)
# Two ranks, unless there is just one GPU to put them on.
RANKS ?= $(if $(filter 1,$(GPUS)),1,2)
REPORT ?= build/gpu-report.md

.PHONY: setup dependencies extensions serve lint pytest test test-tools test-all test-gpu gpu-check soak bench

setup: $(READY)

# Few of the installed modules are ever imported, so only those that are get compiled.
unexport PYTHONDONTWRITEBYTECODE
# The extensions compile while the dependencies install.
$(READY): pyproject.toml setup.py $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(MAKE) --no-print-directory --jobs 2 dependencies extensions
	mkdir -p $(VENV)/typed/lockstep
	ln -sfrt $(VENV)/typed/lockstep collectives model ranks scheduler
	$(BIN)/python -c 'import lockstep.launch.torchrun, lockstep.launch.rank_main, lockstep.frontend.main'
	touch $@

dependencies:
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
		print(*project["dependencies"], *project["optional-dependencies"]["dev"], sep="\n")' \
		> $(VENV)/requirements.txt
	$(BIN)/pip install --quiet --no-compile $(TORCH) --requirement $(VENV)/requirements.txt

extensions:
	$(BIN)/pip install --quiet --no-compile --no-deps --editable .

serve: $(READY)
	exec $(BIN)/lockstep serve --ranks $(RANKS) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(TOOLS)/.ready: tests/deploy/install_tools.sh | $(READY)
	bash $< $(TOOLS)
	touch $@

$(STAND_IN): tests/stand_in/install.sh $(wildcard tests/stand_in/csrc/*) | $(READY)
	bash $< $(VENV) $(VENV)/cuda

test: MARKERS = not slow
test-all: test-tools
test-tools: $(READY)
	$(MAKE) --no-print-directory --jobs 2 $(TOOLS)/.ready $(STAND_IN)
test test-all: $(READY)
	$(MAKE) --no-print-directory --jobs 2 lint pytest MARKERS='$(MARKERS)'

pytest: $(READY)
	PATH="$$PATH:$(abspath $(TOOLS))/bin" \
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m '$(MARKERS)' $(ARGS)

gpu-check: $(READY)
	$(BIN)/python -m tests.gpu.check --report $(REPORT) $(ARGS)

test-gpu: gpu-check

soak: $(READY)
	$(BIN)/python -m tests.soak $(ARGS)

bench: $(READY)
	$(BIN)/lockstep bench $(ARGS)
