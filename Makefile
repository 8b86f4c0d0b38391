PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
TEST_TOOLS = hatchling pytest pytest-xdist pytest-timeout hypothesis pyte transformers accelerate lightning

.PHONY: demo test lint bench bench-peers screenshots test-oldest test-newest test-versions

demo: $(VENV)/ready
	$(BIN)/tdebug demo cnn

test: lint
	$(BIN)/pytest -n 2

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/ready: constraints-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints-dev.txt --editable . $(TEST_TOOLS) ruff mypy import-linter
	touch $@

bench: $(VENV)/ready bench-peers
	$(BIN)/python benchmarks/overhead.py --rounds 30
	$(BIN)/python -m benchmarks.screen
	$(BIN)/python -m benchmarks.growth

bench-peers: .venv-peers/ready
	$(BIN)/python benchmarks/overhead.py --rounds 8 --peers .venv-peers/bin/python

.venv-peers/ready: $(VENV)/ready
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet torch==2.13.0 transformers nnsight==0.8.1 torchlens==2.36.1
	touch $@

screenshots: $(VENV)/ready
	$(BIN)/python -m docs.screenshots

# The oldest and the newest Python and torch that are supported.
test-versions: test-oldest test-newest

test-oldest: OTHER = python3.10
test-oldest: TORCH = torch==2.6.0
test-newest: OTHER = python3.13
test-newest: TORCH = torch
test-oldest test-newest:
	test -d .venv-$@ || $(OTHER) -m venv .venv-$@
	.venv-$@/bin/pip install --quiet $(TORCH) --editable . $(TEST_TOOLS)
	.venv-$@/bin/pytest -n 2
