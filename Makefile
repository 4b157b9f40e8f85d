PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench faults

demo: $(VENV)/.local
	@$(BIN)/broker-sched demo

test: $(VENV)/.test
	$(BIN)/python -m compileall -q broker_sched
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -n 3 --dist worksteal $(if $(ALL),,-m "not slow")
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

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
