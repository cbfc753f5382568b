# Every target makes what it needs. `make serve` gets by without the development tools.
PYTHON ?= python3
VENV ?= .venv
MODEL ?=
ARGS ?=
TORCH := torch==2.13.0

BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard platform/kvgrove/kernels/cpu/native/*)
# The GPU check also runs on an interpreter that already has torch: GPU_PYTHON=python3
GPU_PYTHON ?= $(BIN)/python

.PHONY: serve test lint acceptance gpu-check

serve: $(VENV)/.installed
	@exec $(BIN)/kvgrove serve $(if $(MODEL),"$(MODEL)") $(ARGS)

test: $(VENV)/.tools
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

acceptance: $(VENV)/.tools
	$(BIN)/pytest -m acceptance --timeout 3600 -s $(ARGS)

gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(VENV)/.tools)
	HF_HUB_OFFLINE=1 PYTHONPATH=platform:radix $(GPU_PYTHON) -m pytest --gpu tests/gpu tests/kernels/test_backends.py $(ARGS)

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
