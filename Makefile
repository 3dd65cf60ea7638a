PYTHON ?= python3
PEER_PYTHON ?= python3.12
PEER_VENV ?= .venv-peers
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml constraints.txt hatch_build.py $(wildcard pipeline/core/*.[ch])

.PHONY: install demo quick test gpu lint wheel fuzz format bench bench-loader stress

install: $(VENV)/.installed

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "chunkline needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

# chunkline without extras, which is all that the demo needs.
$(VENV)/.core: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $(VENV)/.core $@

demo: $(VENV)/.core
	$(BIN)/pipeline run catalogs/quickstart.yaml

# Tests start many processes, each of which would compile the source again where Python may not write bytecode.
test: install
	$(BIN)/python -m compileall -q pipeline stages
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)
	$(if $(ARGS),,$(BIN)/pytest --numprocesses 2 --dist worksteal tests/gpu)

quick:
	$(MAKE) test ARGS="-m 'not slow' $(ARGS)"

# On a machine with a GPU. Once everything is installed it needs no network; it writes 12 GB of temporary files.
gpu: $(VENV)/.bench
	$(BIN)/pytest --gpu tests/gpu
	$(BIN)/python -m benchmarks.gpu $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python .ci/check_imports.py

# Builds the wheel, and tries it outside the checkout with only its declared dependencies.
wheel: install
	rm -f dist/chunkline-*.whl
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
	$(BIN)/python .ci/check_wheel.py dist/chunkline-*.whl

# Feeds damaged chunks and plans to the core, compiled with AddressSanitizer. ARGS may be --cases and --seed.
fuzz: install
	$(BIN)/python .ci/fuzz.py $(ARGS)

$(VENV)/.bench: $(VENV)/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

# It keeps about 30 GB in .bench, and needs `minio` on the PATH and Debian's nginx and libnginx-mod-http-echo.
bench-loader: $(VENV)/.bench $(PEER_VENV)/.installed
	$(BIN)/python -m benchmarks.loader.speed --peer-python $(PEER_VENV)/bin/python $(ARGS)

# It writes tens of GB of temporary files, and needs `minio` on the PATH, the data in ../shared and the Hugging Face hub.
bench: bench-loader .venv-deepmd/.installed
	$(BIN)/python -m benchmarks.loader.memory
	$(BIN)/python -m benchmarks.loader.quality
	$(BIN)/python -m benchmarks.preprocess
	$(BIN)/python -m benchmarks.fetch
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.forecast
	$(BIN)/python -m benchmarks.tiles
	$(BIN)/python -m benchmarks.volumes
	$(BIN)/python -m benchmarks.masked
	$(BIN)/python -m benchmarks.pde
	$(BIN)/python -m benchmarks.vision
	$(BIN)/python -m benchmarks.intervals
	$(BIN)/python -m benchmarks.atoms
	$(BIN)/python -m benchmarks.atoms --curve
	$(BIN)/python -m benchmarks.kit.exchange

# It needs 30 GB of free disk, and `minio` on the PATH.
stress: install
	$(BIN)/python -m stress $(ARGS)

# These peers need a newer Python than chunkline does.
$(PEER_VENV)/.installed: benchmarks/loader/peers.txt
	$(PEER_PYTHON) -m venv $(PEER_VENV)
	$(PEER_VENV)/bin/pip install --quiet --requirement $<
	touch $@

# This peer pins its own torch, a CUDA build of about 6 GB. Without CUDA 12's runtime, its LAMMPS crashes on any .pth file.
.venv-deepmd/.installed:
	$(PYTHON) -m venv .venv-deepmd
	.venv-deepmd/bin/pip install --quiet 'deepmd-kit[cpu,torch,lmp]==3.2.0' nvidia-cuda-runtime-cu12
	touch $@

format: install
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
