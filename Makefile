PYTHON ?= python3
BIN := .venv/bin
FLOORS ?= build/floors
# The install compiles nothing, and the tests start many interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test mypy pytest test-floors test-timm

demo: .venv/installed
	$(BIN)/lipshift demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --no-print-directory --jobs 2 mypy pytest

# It takes the time that the tests leave idle.
mypy: .venv/installed-dev
	nice $(BIN)/mypy

# Files keep their order, since sorting them by their number of tests leaves the slowest for last.
pytest: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The tests on the oldest version that pyproject.toml allows of each package. Some have no wheel after Python 3.11.
test-floors: $(FLOORS)/installed
	OMP_NUM_THREADS=1 $(FLOORS)/bin/python -m pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

# timm's own model tests, unmodified, from the source distribution of the installed version.
test-timm: .venv/installed-dev
	rm -rf build/timm && mkdir -p build/timm
	$(BIN)/pip download --quiet --no-deps --no-binary timm --dest build/timm \
		timm==$$($(BIN)/python -c "from importlib.metadata import version; print(version('timm'))")
	tar -xzf build/timm/timm-*.tar.gz -C build/timm --strip-components 1
	rm -r build/timm/timm
	PYTHONPATH=tests $(BIN)/pytest -q -p timm_suite_plugin -k lipshift build/timm/tests/test_models.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@ .venv/installed

$(FLOORS)/installed: pyproject.toml
	$(PYTHON) -m venv $(FLOORS)
	grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install --quiet --no-compile --constraint $(FLOORS)/floors.txt --editable ".[dev]"
	touch $@
