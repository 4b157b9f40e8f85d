PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := -m pytest -n 4 --dist worksteal

.PHONY: demo test lint bench faults

demo: $(VENV)/.local
	@$(BIN)/broker-sched demo

# docs/development.md describes the layers, and ALL, ONLY, QUEUE_TYPE and RABBITMQ.
test: $(VENV)/.test
	$(BIN)/python -m compileall -q broker_sched
ifdef ALL
	$(BIN)/coverage erase
	$(BIN)/coverage run $(PYTEST) tests plugins
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report
else
	$(BIN)/python $(PYTEST) $(or $(ONLY),tests/unit tests/store tests/integration plugins)
endif

# The tests on another version of Python, as in `make test-python-3.14`.
test-python-%: $(VENV)/.local
	$(MAKE) test VENV=$(VENV)/python-$* PYTHON="$$($(BIN)/python -m tests.support.pythons $*)" \
		ONLY="$(or $(ONLY),tests/unit tests/integration)"

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ONLY)

faults: $(VENV)/.test
	$(BIN)/python -m tests.faults $(ARGS)

# The secrets of compose.yaml.
.env:
	@umask 077; $(PYTHON) -c 'import secrets; [print(f"{name}={secrets.token_hex(24)}") \
		for name in ("RABBITMQ_PASSWORD", "POSTGRES_PASSWORD", "API_TOKEN")]' > $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that the demo does not wait for the test tools.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing broker-sched[$*] into $(VENV)"
	@$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[$*]'
	@touch $@
