# Each target builds what it needs in its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# Nothing is compiled at installation, so each of the tests' processes would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
# A worker takes the tests in their order, which shares fixtures, and then helps the other.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: demo test test-slow coverage pytest lint docs figures browser bench bench-learning-rates bench-merging calibration lowest

demo: $(VENV)/installed
	$(BIN)/basinscope demo

test:
	$(MAKE) --no-print-directory --jobs 2 pytest lint docs

# ARGS goes to pytest: make test ARGS="--shuffle 1"
pytest: $(VENV)/installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

# Ray, the browser and the studies.
test-slow: $(VENV)/installed-dev browser
	$(PYTEST) -m slow $(ARGS)

coverage: $(VENV)/installed-dev browser
	$(PYTEST) --cov $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict --quiet

# Runs the examples in the README and the docs, and stores the output and figures that they show.
figures: $(VENV)/installed-dev
	$(BIN)/python tools/doc_examples.py

# ARGS may name one part and its options: make calibration ARGS="intervals --draws 20"
calibration: $(VENV)/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.calibration $(ARGS)

.PHONY: bench-bugs
# How many real bugs `inspect` names and repairs, and how often it blames a sound training.
bench-bugs: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.bugs benchmarks/bugs/set_aside $(ARGS)

.PHONY: bench-stopping
# Whether a checkpoint is called a minimum while its run still gains: about 25 minutes.
bench-stopping: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.bugs.stopping benchmarks/bugs/set_aside $(ARGS)

.PHONY: bench-alarms
# How early the monitor warns, how often it is wrong, and what it costs: about six minutes.
bench-alarms: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.alarms $(ARGS)

# The peers go into a folder of their own, without their dependencies, so that torch stays as it is.
bench: $(VENV)/installed-dev
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target out/bench/peers \
		--requirement benchmarks/peers/requirements.txt
	$(BIN)/python -m benchmarks.peers $(ARGS)

.PHONY: bench-scaling bench-fast-paths
# Every call at 1, 10 and 100 times the examples, points and checkpoints.
bench-scaling: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.scaling $(ARGS)

# Each fast path, switched off. It needs the ResNet that `make bench` trains.
bench-fast-paths: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.fast_paths $(ARGS)

# In a folder of another name, dill would take the packages for scripts, and fail to pickle them.
PEERS := out/compatibility/site-packages

.PHONY: compatibility
# Other libraries' models against a plain loop. It fails on a wrong number or a traceback.
compatibility: $(VENV)/installed-dev
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(PEERS) \
		--requirement benchmarks/compatibility/requirements.txt
	PYTHONPATH=$(PEERS) $(BIN)/python -m benchmarks.compatibility $(ARGS)

.PHONY: bench-alignment
# The barrier that each alignment leaves between small networks, which it trains once.
bench-alignment: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.alignment $(ARGS)

.PHONY: devices
# Every measurement on stand-ins for a CUDA and an MPS device. They are built with g++.
devices: $(VENV)/installed-dev
	$(BIN)/python -m tests.devices cuda
	$(BIN)/python -m tests.devices mps

.PHONY: gpu
# The self-test, the device tests and a short benchmark, to out/gpu.md: eight minutes at most.
gpu: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.device $(ARGS)

bench-learning-rates: $(VENV)/installed-dev
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target out/bench/peers \
		--requirement benchmarks/learning_rates/requirements.txt
	$(BIN)/python -m benchmarks.learning_rates.scripts $(or $(ARGS),benchmarks/bugs/set_aside/healthy)

bench-merging: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.merging $(ARGS)
	$(BIN)/python -m benchmarks.merging.memory
	$(BIN)/python -m benchmarks.merging.forgetting

# The oldest release of each library that pyproject.toml admits.
LOWEST := out/lowest
LOWEST_TESTS ?= tests/capturing tests/cli tests/datasets tests/formats tests/integrations \
	tests/linalg tests/speed/test_curvature.py tests/speed/test_precision.py \
	tests/reporting/test_figures.py tests/runtime tests/scale/test_ray.py \
	tests/studies/test_settings.py tests/weights
lowest: $(LOWEST)/installed
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest -q $(LOWEST_TESTS)

$(LOWEST)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear $(LOWEST)
	grep -oE '[a-z0-9-]+>=[0-9.]+' pyproject.toml | grep -vE '^hatchling>' | sed 's/>=/==/' > $(LOWEST)/bounds.txt
	grep -E '^(pytest|hypothesis)==' constraints.txt >> $(LOWEST)/bounds.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-compile --constraint $(LOWEST)/bounds.txt \
		--editable '.[transformers,lightning,tensorboard,ray]' pytest hypothesis
	touch $@

# The report is tested in the system's Chromium. Without one those tests skip, except in CI.
browser:
	@if command -v chromium >/dev/null; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium >/dev/null; \
	else echo "Install Chromium to test the report in a browser."; fi

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/installed
