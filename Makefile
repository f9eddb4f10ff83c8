PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run flwr-run deploy-demo test test-slow lint

run: $(INSTALLED)
	$(BIN)/fl-dp $(ARGS)

# `flwr run . --stream` with Ray and Flower kept from contacting anyone.
flwr-run: $(INSTALLED)
	$(BIN)/python -m fl_dp.engines.flwr_run $(ARGS)

# A SuperLink and three SuperNodes on loopback, with TLS and node authentication.
deploy-demo: $(INSTALLED)
	$(BIN)/python -m fl_dp.deployment.demo

test: $(INSTALLED)
	$(BIN)/pytest -m "not slow"

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
