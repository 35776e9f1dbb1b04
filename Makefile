PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-quick test-gpu lint docs notebooks package

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(PIP_FLAGS) -e ".[dev]"
	touch $@

demo: $(READY)
	rm -rf runs/demo
	$(BIN)/lightning-noisy run confused-digits --out runs/demo

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

test-quick: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m "not slow"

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
