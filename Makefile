# Every target makes what it needs. `make serve` gets by without the development tools.
PYTHON ?= python3
VENV ?= .venv
MODEL ?=
ARGS ?=
TEST_PROCESSES ?= 2
TORCH := torch==2.13.0

BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard platform/kvgrove/kernels/cpu/native/*)
# The GPU check also runs on an interpreter that already has torch: GPU_PYTHON=python3
GPU_PYTHON ?= $(BIN)/python
GPU_JOBS ?= 12
# NVIDIA's containers let torch round float32 products to TF32, which the bounds do not allow for.
GPU_PYTEST = HF_HUB_OFFLINE=1 NVIDIA_TF32_OVERRIDE=0 \
	PYTHONPATH="platform:radix$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) -m pytest --gpu -q
GPU_TESTS := tests/gpu --ignore tests/gpu/exclusive tests/engine/test_sampler.py \
	tests/kernels/test_backends.py tests/kernels/test_triton_attention.py tests/kernels/test_fp8.py \
	tests/kernels/test_packed.py

.PHONY: serve demo test lint acceptance bench gpu-check

serve: $(VENV)/.installed
	@exec $(BIN)/kvgrove serve $(if $(MODEL),"$(MODEL)") $(ARGS)

demo: $(VENV)/.installed
	@exec $(BIN)/kvgrove demo $(if $(MODEL),"$(MODEL)") $(ARGS)

test: $(VENV)/.tools
	$(BIN)/pytest --numprocesses $(TEST_PROCESSES) --dist loadgroup $(ARGS)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

acceptance: $(VENV)/.ray
	$(BIN)/pytest -m acceptance --timeout 3600 -s $(ARGS)

bench: $(VENV)/.tools
	$(BIN)/python -m benchmarks.suite $(if $(MODEL),--model "$(MODEL)") $(ARGS)

# Compiling takes most of the first part's time, so its tests share the GPU. The second part needs
# the GPU alone, and runs even if the first has failed.
gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(VENV)/.tools)
	OMP_NUM_THREADS=2 $(GPU_PYTEST) -n logical --maxprocesses $(GPU_JOBS) $(GPU_TESTS) $(ARGS); \
	first=$$?; $(GPU_PYTEST) tests/gpu/exclusive $(ARGS) && exit $$first

$(VENV)/.installed: $(BUILD_INPUTS)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kvgrove needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(TORCH) --editable .
	touch $@

# Installs the extra's packages alone, so that the kernels are not compiled a second time.
$(VENV)/.tools: $(VENV)/.installed
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["dev"], sep="\n")' > $(VENV)/dev-requirements.txt
	$(BIN)/pip install $(TORCH) --requirement $(VENV)/dev-requirements.txt
	touch $@

$(VENV)/.ray: $(VENV)/.tools
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["ray"], sep="\n")' > $(VENV)/ray-requirements.txt
	$(BIN)/pip install --requirement $(VENV)/ray-requirements.txt
	touch $@
