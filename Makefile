VERSION := $(shell cat .python-version)
# uv fetches a Python that is missing.
PYTHON ?= $(shell python$(VERSION) -c 'import sys; print(sys.executable)' 2>/dev/null \
  || (uv python install -q $(VERSION) && uv python find --system $(VERSION)) 2>/dev/null)
# What pip installs first. To choose a build: TORCH="torch --index-url <PyTorch's index for it>".
TORCH ?= torch
BIN := .venv/bin
READY := .venv/ready-$(VERSION)

.PHONY: train test

train: $(READY)
	$(BIN)/python train.py $(ARGS)

test: $(READY)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy & types=$$!; $(BIN)/pytest -q -n 2 --dist worksteal; tests=$$?; wait $$types && exit $$tests

$(READY): pyproject.toml
	@$(BIN)/python -V 2>/dev/null | grep -q '^Python $(VERSION)\.' || { \
	  python="$(PYTHON)"; test -n "$$python" || { \
	    echo "Python $(VERSION) is missing: install it, or run 'pip install uv' and make fetches it" >&2; \
	    exit 1; }; \
	  "$$python" -m venv --clear .venv; }
	$(BIN)/pip install -q --upgrade $(TORCH)
	$(BIN)/pip install -q -e .
	touch $@

$(READY)-dev: $(READY)
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
