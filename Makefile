VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup
export SRC LABELS MEDIA PHOTOS

# Unless PYTHON is given, it is the first of these that is tested and can make an environment.
TESTED := 3.11 3.12 3.13
CANDIDATES := $(BIN)/python python3 $(TESTED:%=python%)
version_of = $(shell $(1) -c 'import ensurepip, sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null)
ifndef PYTHON
PYTHON := $(firstword $(foreach x,$(CANDIDATES),$(if $(filter $(TESTED),$(call version_of,$x)),$x)) python3)
endif
LIBRARY := $(VENV)/lib/python$(call version_of,$(PYTHON))
INSTALLED := $(LIBRARY)/.installed
require = @$(PYTHON) -c '$(1)' 2>/dev/null || { echo "$(PYTHON) $(2), or name another: make PYTHON=PATH" >&2; exit 1; }

# `make pins` leaves torch alone, since a new release may need a newer driver. Move it after a run on a GPU.
TORCH := torch==2.14.1 torchvision==0.29.1
COMPILE := $(BIN)/uv pip compile --quiet --upgrade --no-annotate --custom-compile-command 'make pins'

.PHONY: install demo test test-slow test-all test-newest pins chaos lint bench bench-batches openapi

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(call require,import sys; sys.exit(sys.version_info < (3, 11)),is missing or too old. Install Python 3.11 to 3.13)
	$(call require,import ensurepip,cannot make a virtual environment. Install python3-venv)
	test -x $(BIN)/pip -a -d $(LIBRARY) && $(BIN)/python -c '' || $(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --upgrade pip
	$(BIN)/python -m pip install --constraint constraints.txt --build-constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	@$(BIN)/python examples/demo.py "$$SRC" "$$LABELS"

test: $(INSTALLED)
	$(PYTEST) -m 'not slow'

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

test-all: $(INSTALLED)
	$(PYTEST)

test-newest: $(INSTALLED)
	$(BIN)/uv venv --clear --python $(PYTHON) .venv-newest
	$(BIN)/uv pip install --python .venv-newest --upgrade --compile-bytecode --editable '.[dev]'
	.venv-newest/bin/python examples/demo.py
	$(PYTEST:$(BIN)/%=.venv-newest/bin/%) -m 'not slow'

# This needs no $(INSTALLED), which cannot be made while the ranges and the pins disagree.
# AWS's image has its own transformers and NumPy, so its pins leave those out and suit any NumPy 2.
pins:
	test -x $(BIN)/uv || $(MAKE) install
	backend=$$(echo flit_core | $(COMPILE) --no-header - | tr - _) && sed -i "s/flit_core==[0-9.]*/$${backend:?}/" pyproject.toml
	printf '%s\n' $(TORCH) | $(COMPILE) pyproject.toml --extra dev --constraints - \
		--universal --python-version 3.11 --output-file constraints.txt
	echo 'numpy<2.1' | $(COMPILE) pyproject.toml --extra neuron --constraints - \
		--no-emit-package numpy --no-emit-package transformers \
		--python-platform x86_64-manylinux_2_39 --python-version 3.12 --output-file constraints-neuron.txt
	printf '%s\n' langchain-openai litellm | $(COMPILE) - \
		--universal --python-version 3.11 --output-file tests/api/openai_clients/requirements.txt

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
	$(BIN)/python -m tests.api.test_openapi > api/openapi.json
