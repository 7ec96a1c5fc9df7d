PYTHON ?= python3
# What pip installs first. To choose a build: TORCH="torch --index-url <PyTorch's index for it>".
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: train test

train: .venv/ready
	$(BIN)/python train.py $(ARGS)

test: .venv/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

.venv/ready: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e .
	touch $@

.venv/ready-dev: .venv/ready
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
