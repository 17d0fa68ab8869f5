# Every target installs what it needs. `make help` lists them.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PY := $(BIN)/python
# Depend on this to have the package and the development tools in $(VENV).
VENV_READY := $(VENV)/.ready
PYTEST_ARGS ?=
TEST_PROCESSES ?= 2

# make/*.mk append targets to these.
TEST_DEPS := native
TEST_SUITES :=
LINT_DEPS := native-lint
BENCH_DEPS := native
CI_SUITES :=

# $(call need,PROGRAM or /PATH,DEBIAN PACKAGES) installs the packages if the first is missing.
need = @scripts/need-package $(1) $(2)

.DEFAULT_GOAL := help
.DELETE_ON_ERROR:
include $(sort $(wildcard make/*.mk))

.PHONY: help venv run test lint format bench ci ci-test ci-environments constraints

help: ## List these targets
	@grep -hE '^[a-z0-9-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' \
		| awk -F '\t' '{ printf "  %-20s %s\n", $$1, $$2 }'

venv: $(VENV_READY) ## Set up .venv with the package and the development tools

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' \
		|| { echo 'The daemon needs Python 3.11 to 3.13: try make PYTHON=python3.12' >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/need-package '' python3-venv
	$(PYTHON) -m venv $(VENV)

INSTALL = KVCACHED_NATIVE=0 $(PY) -m pip install --quiet --disable-pip-version-check \
	--constraint constraints.txt --editable

$(VENV_READY): pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.runnable

# Without the development tools, which take longer to install than all the rest.
$(VENV)/.runnable: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

run: $(VENV)/.runnable ## Start a small daemon on loopback, as this user
	@config=$$($(PY) scripts/trial_config.py) && exec $(BIN)/kvcached serve --config "$$config"

test: $(VENV_READY) $(TEST_DEPS) ## Run the tests
	$(PY) -m pytest --numprocesses $(TEST_PROCESSES) --dist loadfile $(PYTEST_ARGS)
	$(if $(TEST_SUITES),$(MAKE) --no-print-directory $(TEST_SUITES))

lint: $(VENV_READY) $(LINT_DEPS) ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV_READY) ## Format the Python code
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

bench: $(VENV_READY) $(BENCH_DEPS) ## Measure one node against its targets
	$(call need,fio,fio)
	$(PY) -m bench.local

# Two at a time, to stay well under 45 minutes on two cores.
IN_PAIRS = $(MAKE) --no-print-directory --jobs 2 --output-sync=line

ci: $(VENV_READY) ## Run all that CI runs
	$(IN_PAIRS) lint ci-environments
	@# Writing the installs back would stall the disk under the first tests.
	sync --file-system .
	$(IN_PAIRS) ci-test $(CI_SUITES)

# The longest suite. With prerequisites of its own, make would start it last.
ci-test:
	$(MAKE) --no-print-directory test

# One after the other: each install writes its metadata into the checkout.
ci-environments:
	$(MAKE) --no-print-directory --jobs 1 $(TEST_DEPS) torch-env adapters-env \
		$(VENV_313)/.ready $(VENV_FLOORS)/.ready

constraints: ## Pin constraints.txt to the newest releases
	$(BIN)/uv pip compile --quiet --upgrade --extra dev --no-header --no-annotate \
		--python $(PY) --output-file constraints.txt pyproject.toml
