PYTHON ?= python3
VENV ?= .venv
DEVICE ?= $(if $(filter Darwin,$(shell uname)),mps,cuda)
BIN = $(VENV)/bin
TEST_TOOLS = hatchling pytest pytest-xdist pytest-timeout hypothesis pyte coverage transformers accelerate lightning
# The tests start hundreds of processes, which need bytecode, and whose idle threads must not spin on a shared core.
# They also wait a good deal, so three workers suit two cores.
pytest = $(1)/python -m compileall -q tdebug && OMP_WAIT_POLICY=PASSIVE $(1)/pytest -n 3 --dist worksteal

.PHONY: demo test lint bench bench-peers screenshots test-gpu test-oldest test-newest test-versions

demo: $(VENV)/ready
	$(BIN)/tdebug demo cnn

test: lint
	$(call pytest,$(BIN))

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
	$(BIN)/python -m compileall -q tdebug
	$(BIN)/python benchmarks/overhead.py --rounds 30
	$(BIN)/python benchmarks/overhead.py --rounds 30 --record
	$(BIN)/python -m benchmarks.screen
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.recurrence
	$(BIN)/python -m benchmarks.lines
	$(BIN)/python -m benchmarks.check
	$(BIN)/python -m benchmarks.profile_times

bench-peers: .venv-peers/ready
	$(BIN)/python benchmarks/overhead.py --rounds 8 --peers .venv-peers/bin/python
	$(BIN)/python benchmarks/peer_traincheck.py .venv-peers/bin

.venv-peers/ready: $(VENV)/ready
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet torch==2.13.0 transformers nnsight==0.8.1 torchlens==2.36.1 traincheck==0.2.0
	touch $@

screenshots: $(VENV)/ready
	$(BIN)/python -m docs.screenshots

# The tests that `make test` runs on a stand-in accelerator, on a real one. PYTHON's own torch is used.
test-gpu:
	test -d .venv-$@ || $(PYTHON) -m venv --system-site-packages .venv-$@
	.venv-$@/bin/pip install --quiet --editable . $(TEST_TOOLS)
	TDEBUG_TEST_DEVICE=$(DEVICE) .venv-$@/bin/python -m pytest -m gpu

# The oldest Python with the lowest declared version of every dependency, and the newest of everything.
test-versions: test-oldest test-newest

test-oldest: OTHER = python3.10
test-oldest: PINS = $(shell sed -n 's/^    "\([a-z]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
test-newest: OTHER = python3.13
test-oldest test-newest:
	test -d .venv-$@ || $(OTHER) -m venv .venv-$@
	.venv-$@/bin/pip install --quiet $(PINS) --editable . $(TEST_TOOLS)
	$(call pytest,.venv-$@/bin)
