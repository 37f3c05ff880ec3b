# Each target first makes .venv and installs what it needs. `make WERROR=ON ...` turns compiler warnings into errors.
PYTHON ?= python3
WERROR ?= OFF
export PATH := $(CURDIR)/.venv/bin:$(PATH)

# Engines need the CUDA kernels, and TensorRT-RTX has wheels for x86-64 alone.
comma := ,
EXTRAS ?= cpu,dev$(if $(and $(shell command -v nvcc),$(filter x86_64,$(shell uname -m))),$(comma)rtx)
NATIVE := $(shell find roihead/csrc plugins tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
INSTALLED := .venv/installed-werror-$(WERROR)

.PHONY: install demo test test-full bench lint format

install: $(INSTALLED)

.venv/tools:
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --upgrade pip
	.venv/bin/python -m pip install --quiet scikit-build-core cmake ninja torch torchvision
	touch $@

$(INSTALLED): .venv/tools pyproject.toml CMakeLists.txt $(wildcard cmake/*) $(filter-out tests/%,$(NATIVE))
	.venv/bin/python -m pip install --quiet --no-build-isolation --editable '.[$(EXTRAS)]' \
	  -C build-dir=build/dev -C cmake.define.ROIHEAD_WERROR=$(WERROR)
	touch $@

demo: install
	.venv/bin/python examples/demo.py build/demo

test: install
	.venv/bin/python -m pytest -q

test-full: install
	.venv/bin/python -m pytest -q -s -m full_size

bench: install
	.venv/bin/python -m benchmarks

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/clang-format --dry-run --Werror $(NATIVE)
	.venv/bin/mypy

format: install
	.venv/bin/ruff check --fix-only .
	.venv/bin/ruff format .
	.venv/bin/clang-format -i $(NATIVE)
