PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-oldest lint

demo: .venv/installed
	$(BIN)/grounding run --out out/demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# With the oldest releases that pyproject.toml allows. It needs uv.
test-oldest:
	uv venv --clear --python $(PYTHON) .venv-oldest
	uv pip compile --quiet --python .venv-oldest --resolution lowest-direct --no-deps pyproject.toml -o .venv-oldest/pins.txt
	uv pip install --python .venv-oldest --editable '.[dev]' --constraint .venv-oldest/pins.txt
	.venv-oldest/bin/pytest

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	$(BIN)/python -m pip install --no-deps clip_benchmark==1.6.2  # The tests need only its metric.
	touch $@ .venv/installed
