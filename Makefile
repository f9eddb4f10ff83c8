PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run flwr-run flower-app deploy-demo test test-slow test-gpu lint bench reproduce

run: $(INSTALLED)
	$(BIN)/fl-dp $(ARGS)

# `flwr run . --stream` with Ray and Flower kept from contacting anyone.
flwr-run: $(INSTALLED)
	$(BIN)/python -m fl_dp.flower.flwr_run $(ARGS)

# examples/flower_app in the same way.
flower-app: ARGS ?= --federation-config num-supernodes=10 --run-config nodes=10
flower-app: $(INSTALLED)
	cd examples/flower_app && ../../$(BIN)/python -m fl_dp.flower.flwr_run $(ARGS)

# A SuperLink and three SuperNodes on loopback, with TLS and node authentication.
deploy-demo: $(INSTALLED)
	$(BIN)/python -m fl_dp.cli.deploy_demo

test: $(INSTALLED)
	$(BIN)/pytest -m "not slow" -n auto --maxprocesses 8 --dist worksteal

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow -n 2 --dist worksteal

# The other targets hide any GPU, and run these on a pretended one.
test-gpu: $(INSTALLED)
	$(BIN)/pytest --gpu tests/gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Beside pfl, Flower and Opacus. Both targets need Fashion-MNIST, and this one the hub and an idle machine.
bench: $(INSTALLED)
	$(BIN)/python benchmarks/compare.py $(ARGS)

reproduce: $(INSTALLED)
	$(BIN)/python benchmarks/reproduce.py $(ARGS)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev,hf]"
	touch $@
