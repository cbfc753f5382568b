# Every target makes what it needs. `make serve` gets by without the development tools.
PYTHON ?= python3
VENV ?= .venv
MODEL ?=
ARGS ?=
TEST_PROCESSES ?= 2
TORCH := torch==2.13.0

BIN := $(VENV)/bin
# Compiles what is not current. With -P, the files beside the script cannot shadow Python's own.
COMPILE_KERNELS = $(BIN)/python -P platform/kvgrove/kernels/cpu/builds.py
# Installs the packages of one list in pyproject.toml. $(1) is the list's subscript.
INSTALL = $(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]$(1), sep="\n")' > $@.txt && \
	$(BIN)/pip install $(TORCH) --requirement $@.txt
# The GPU check also runs on an interpreter that already has torch: GPU_PYTHON=python3
GPU_PYTHON ?= $(BIN)/python
GPU_JOBS ?= 12
# NVIDIA's containers let torch round float32 products to TF32, which the bounds do not allow for.
GPU_PYTEST = HF_HUB_OFFLINE=1 NVIDIA_TF32_OVERRIDE=0 \
	PYTHONPATH="$(CURDIR)/platform:$(CURDIR)/radix:$(CURDIR)/tenants:$(CURDIR)/migrations$${PYTHONPATH:+:$$PYTHONPATH}" \
	$(GPU_PYTHON) -m pytest --gpu -q
GPU_TESTS := tests/gpu --ignore tests/gpu/exclusive tests/engine/test_sampler.py \
	tests/kernels/test_backends.py tests/kernels/test_triton_attention.py tests/kernels/test_fp8.py \
	tests/kernels/test_packed.py tests/kernels/test_int8_kv.py tests/kernels/test_recurrence.py \
	tests/kernels/test_small_operations.py

.PHONY: serve demo test lint acceptance bench gpu-check gpu-wheels install tools kernels test-kernels

serve: install
	@exec $(BIN)/kvgrove serve $(if $(MODEL),"$(MODEL)") $(ARGS)

demo: install
	@exec $(BIN)/kvgrove demo $(if $(MODEL),"$(MODEL)") $(ARGS)

# The tests start many servers. Where Python may not write bytecode, each would compile the source.
test: tools
	$(BIN)/python -m compileall -q platform radix tenants migrations
	$(BIN)/pytest --numprocesses $(TEST_PROCESSES) --dist loadgroup $(ARGS)

lint: tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

acceptance: tools $(VENV)/.ray
	$(BIN)/pytest -m acceptance --timeout 3600 -s $(ARGS)

bench: tools
	$(BIN)/python -m benchmarks.suite $(if $(MODEL),--model "$(MODEL)") $(ARGS)

# Compiling takes most of the first part's time, so its tests share the GPU. The second part needs
# the GPU alone, and runs even if the first has failed.
gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),tools)
	rm -rf build/gpu-check
	OMP_NUM_THREADS=2 $(GPU_PYTEST) -n logical --maxprocesses $(GPU_JOBS) $(GPU_TESTS) $(ARGS); \
	first=$$?; $(GPU_PYTEST) tests/gpu/exclusive $(ARGS) && exit $$first

# All that the check needs beside torch and Triton, for a GPU machine that has no network.
gpu-wheels:
	mkdir -p build/wheels
	$(PYTHON) -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*project["dependencies"], *project["optional-dependencies"]["gpu-check"], sep="\n")' | \
	grep -v '^torch' > build/wheels/requirements.txt
	$(PYTHON) -m pip download --only-binary :all: --dest build/wheels -r build/wheels/requirements.txt $(ARGS)

# The kernels compile while pip installs the packages.
install: $(BIN)/pip
	@$(MAKE) --no-print-directory --silent --jobs 2 kernels $(VENV)/.packages
	@$(MAKE) --no-print-directory --silent $(VENV)/.project

tools: $(BIN)/pip
	@$(MAKE) --no-print-directory --silent --jobs 2 test-kernels $(VENV)/.dev
	@$(MAKE) --no-print-directory --silent $(VENV)/.project

kernels: $(BIN)/pip
	$(COMPILE_KERNELS)

test-kernels: $(BIN)/pip
	$(COMPILE_KERNELS) --all

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kvgrove needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.packages: pyproject.toml | $(BIN)/pip
	$(call INSTALL,["dependencies"])
	touch $@

$(VENV)/.project: setup.py $(VENV)/.packages
	$(BIN)/pip install --no-deps --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.packages
	$(call INSTALL,["optional-dependencies"]["dev"])
	touch $@

$(VENV)/.ray: $(VENV)/.dev
	$(call INSTALL,["optional-dependencies"]["ray"])
	touch $@
