# Each target sets up what it needs: a virtual environment, the package, and any program that is missing.

PYTHON ?= python3
VENV ?= .venv
# Most tests wait for a server or a timer, so more processes than cores pay off.
JOBS ?= 4
# Passed on to pytest or the benchmarks, as in: make test ARGS='-k limiter'
ARGS ?=

BIN := $(VENV)/bin
NEED := .ci/install $(VENV)

.PHONY: demo test test-windows lint soak conformance fuzz upgrade-trial bench docs
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-core
	@$(NEED) postgresql
	$(BIN)/wsqueue demo

test: $(VENV)/.has-test
	@$(NEED) postgresql pgbouncer chromium
	$(BIN)/pytest -n $(JOBS) $(ARGS)

test-windows: $(VENV)/.has-test
	@$(NEED) postgresql wine
	$(BIN)/python -m tests.windows $(ARGS)

lint: $(VENV)/.has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict

soak: $(VENV)/.has-test
	@$(NEED) postgresql pgbouncer
	$(BIN)/pytest --soak $(ARGS)

conformance: $(VENV)/.has-test
	$(BIN)/python -m tests.conformance $(ARGS)

fuzz: $(VENV)/.has-test $(VENV)/.has-fuzz
	$(BIN)/python -m tests.conformance.fuzz $(ARGS)

upgrade-trial: $(VENV)/.has-test
	@$(NEED) postgresql
	$(BIN)/python -m tests.upgrade.trial $(ARGS)

bench: $(VENV)/.has-bench
	@$(NEED) postgresql redis-server
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build -W --keep-going -q docs docs/_build/html

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("wsqueue needs Python 3.10 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: setup.py | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.$(if $(filter core,$*),,[$*])'
	@touch $@
