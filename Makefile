PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install serve test test-gpu lint format

## Set up .venv.
install: .venv/.installed

## Serve mercury-mini on http://127.0.0.1:8000. More flags: make serve ARGS="--lite --port 9000"
serve: .venv/.installed
	@exec $(BIN)/mercury serve $(ARGS)

## Run the tests. A part of them: make test ARGS="-m 'not ray'"
test: .venv/.installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

## Run the tests that need a CUDA device.
test-gpu: .venv/.installed-dev
	$(BIN)/python -m pytest --confcutdir tests/gpu tests/gpu $(ARGS)

## Check style, types and the direction of imports.
lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv; the first time takes a few minutes."
	$(PIP) --editable .
	@touch $@

.venv/.installed-dev: .venv/.installed
	$(PIP) --editable '.[dev]'
	@touch $@
