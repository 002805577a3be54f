PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

# Without bytecode, every start of torch takes over twice as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint bench

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(shell grep '^torch==' constraints.txt) --constraint constraints.txt
	$(BIN)/pip install --quiet --editable '.[dev]' --constraint constraints.txt
	touch $@

demo: setup
	$(BIN)/python examples/digits/demo.py

test: setup
	$(BIN)/pytest --numprocesses=2 --dist=worksteal

lint: setup
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.recovery
