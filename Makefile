# The interpreter for `demo` and the GPU targets.
PYTHON ?= python3
# The interpreter of the development environment: the newest that every dependency has wheels for.
DEV_PYTHON ?= python$(shell cat .python-version)
NEWEST_PYTHON ?= python3.15

VENV ?= .venv
BIN := $(VENV)/bin
DEMO_VENV := build/demo-venv
HUB := build/example-hub
PYTEST := $(BIN)/pytest --numprocesses auto --dist worksteal

# Many tests start a new interpreter, which would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast lint test-install test-gpu docs bench bench-gpu format

demo: $(DEMO_VENV)/.installed
	$(DEMO_VENV)/bin/python examples/demo.py
	$(DEMO_VENV)/bin/python examples/make_hub.py $(HUB)
	$(DEMO_VENV)/bin/properly score $(HUB)/model-output $(HUB)/target-data.csv --baseline baseline
	$(DEMO_VENV)/bin/properly compare $(HUB)/model-output $(HUB)/target-data.csv --transform log1p

test: lint
	$(PYTEST)

test-fast: $(VENV)/.test
	$(PYTEST) -m "not slow"

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Installs the last commit as users would, outside the checkout.
test-install: $(VENV)/.test
	$(BIN)/python tests/check_installation.py $(NEWEST_PYTHON)

# From nothing, since an incremental build does not repeat its warnings.
docs: $(VENV)/.docs
	rm -rf build/docs docs/generated
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs
	@echo "Open build/docs/index.html"

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks $(if $(ONLY),"$(ONLY)")

# These two use the PyTorch and Triton that $(PYTHON) has, and need no network or installation.
test-gpu:
	$(PYTHON) -m pytest tests/gpu/checks

bench-gpu:
	$(PYTHON) -m benchmarks.gpu $(if $(ONLY),"$(ONLY)")

format: $(VENV)/.test
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

$(DEMO_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(DEMO_VENV)
	$(DEMO_VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.created: .python-version
	$(DEV_PYTHON) -m venv --clear $(VENV)
	touch $@

$(VENV)/.test $(VENV)/.docs: $(VENV)/.%: $(VENV)/.created pyproject.toml
	$(BIN)/python -m pip install --quiet --editable ".[all]" --group $*
	touch $@
