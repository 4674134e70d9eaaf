PYTHON ?= python3
VENV ?= .venv
# The release that the tests run on. Any from 2.11 on works: make TORCH=torch==2.11.0
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: install quickstart test lint gpu-check gpu-check-1 gpu-check-2 gpu-check-rehearsal

install: $(VENV)/.installed

quickstart: install
	$(BIN)/strumamba pretrain quickstart

# The same on every machine. `make gpu-check` runs the tests that use a GPU.
test: install
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These install nothing, and use the environment of `make install` only if it is there.
GPU_CHECK := $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py

gpu-check:
	$(GPU_CHECK) 1 2

gpu-check-1 gpu-check-2: gpu-check-%:
	$(GPU_CHECK) $*

gpu-check-rehearsal: install
	$(GPU_CHECK) 1 2 --rehearse

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@
