PYTHON ?= python3
BIN := .venv/bin
RUNS := .venv/.runs
READY := .venv/.installed

.PHONY: demo test test-full test-gpu lint docs notebooks package

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(RUNS): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(PIP_FLAGS) -e .
	touch $@

$(READY): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(PIP_FLAGS) -e ".[dev]"
	touch $@ $(RUNS)

demo: $(RUNS)
	rm -rf runs/demo
	$(BIN)/lightning-noisy run confused-digits --out runs/demo

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-full: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

test-gpu: $(READY)
	$(BIN)/python -m pytest -q -m gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/mkdocs build --strict --site-dir build/site

notebooks: $(READY)
	$(BIN)/python notebooks/execute.py

package: $(READY)
	$(BIN)/python -m build
