PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: demo test test-unit lint test-oldest test-drivers test-symfony test-cluster test-upgrade soak soak-short bench clean

demo: $(VENV)/.runtime
	$(BIN)/python examples/demo.py

test-unit: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 tests/unit $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 4 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every dependency at the lowest version that pyproject.toml allows.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	grep -v '^requires' pyproject.toml | grep -oE '"[a-z-]+(\[[a-z]+\])?>=[0-9.]+' | sed -E 's/"|\[.*\]//g; s/>=/==/' > .venv-oldest/pins.txt
	PIP_CONSTRAINT=.venv-oldest/pins.txt $(MAKE) test VENV=.venv-oldest

# The transport contract on the lowest and on the highest driver versions that pyproject.toml allows.
test-drivers: $(VENV)/.dev
	$(BIN)/python -m tests.driver_versions $(ARGS)

test-symfony: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 tests/e2e/symfony $(ARGS)

test-cluster: $(VENV)/.dev
	$(if $(STAMPBUS_TEST_KUBECONFIG),,$(error Set STAMPBUS_TEST_KUBECONFIG to the kubeconfig of a cluster that you can spare))
	$(BIN)/pytest -q -n 6 --maxschedchunk 1 tests/e2e/kubernetes $(ARGS)

# Upgrades the chart from the released commit under load. docs/kubernetes/measurements.md names the images that it needs.
test-upgrade: $(VENV)/.dev
	$(BIN)/python -m benchmarks.operator_upgrade $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak $(ARGS)

soak-short: $(VENV)/.dev
	$(BIN)/python -m tests.soak --brokers redis-sentinel redis-cluster pgbouncer rabbitmq-cluster --seconds 8 --seed 1

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(PIP) -e .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(PIP) -e '.[dev]'
	@touch $@ $(VENV)/.runtime
