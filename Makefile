PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
export SRC LABELS MEDIA PHOTOS

.PHONY: install demo test test-all chaos lint bench bench-batches openapi

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	@$(BIN)/python examples/demo.py "$$SRC" "$$LABELS"

test: $(INSTALLED)
	$(BIN)/pytest -m 'not slow' -n 2 --dist loadgroup

test-all: $(INSTALLED)
	$(BIN)/pytest

chaos: $(INSTALLED)
	$(BIN)/python -m tests.chaos

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	@$(BIN)/python -m benchmarks.table --media "$$MEDIA"

bench-batches: $(INSTALLED)
	$(BIN)/python -m benchmarks.batches photos "$${PHOTOS:?set PHOTOS to a folder of photos}"
	$(BIN)/python -m benchmarks.batches scale

openapi: $(INSTALLED)
	$(BIN)/python -m tests.test_openapi > api/openapi.json
