PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
PINS := requirements-dev.txt

# Compiling every module of the frameworks takes minutes, and most are never imported. Python
# caches the others on first import instead, as long as it is allowed to.
INSTALL := $(BIN)/python -m pip install --no-compile --constraint $(PINS)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-gpu test-all lint bench
.NOTPARALLEL:

demo: $(VENV)/demo.stamp
	$(BIN)/python examples/demo.py

test: $(VENV)/dev.stamp
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow and not gpu"

test-slow: $(VENV)/dev.stamp
	$(BIN)/pytest -n 2 --dist loadfile -m "slow and not gpu"

test-gpu: $(VENV)/dev.stamp
	$(BIN)/pytest --gpu

test-all: test test-slow test-gpu

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/dev.stamp
	$(BIN)/python benchmarks/run.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.stamp: $(PINS) setup.cfg | $(BIN)/pip
	$(INSTALL) --editable . torch lightning scikit-learn
	touch $@

$(VENV)/dev.stamp: $(PINS) setup.cfg | $(BIN)/pip
	grep -vE '^tf_keras==' $(PINS) > $(VENV)/requirements.txt
	$(INSTALL) --editable . --requirement $(VENV)/requirements.txt
	$(INSTALL) --no-deps tf_keras
	touch $@ $(VENV)/demo.stamp
