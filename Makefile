# Each target first makes .venv and installs what it needs. `make WERROR=ON ...` turns compiler warnings into errors.
PYTHON ?= python3
WERROR ?= OFF
unexport MAKEFLAGS  # under -j, Ninja complains of the job server of make 4.3
unexport PYTHONDONTWRITEBYTECODE  # many containers set it, and each process of the tests would then compile the source
VENV_TOOLS := PATH="$(CURDIR)/.venv/bin:$$PATH"

# Engines need the CUDA kernels, and TensorRT-RTX has wheels for x86-64 alone.
comma := ,
HAS_CUDA := $(and $(shell command -v nvcc),$(filter x86_64,$(shell uname -m)))
EXTRAS ?= cpu,dev$(if $(HAS_CUDA),$(comma)rtx)
NULL_CUDA_IF_ABLE := $(and $(HAS_CUDA),$(findstring Free Software,$(shell $(CXX) --version)),null-cuda)
STATIC_BUILD_IF_ABLE := $(and $(HAS_CUDA),static-build)
NATIVE := $(shell find roihead/csrc plugins benchmarks examples tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
PARALLEL_PYTEST := OMP_NUM_THREADS=1 .venv/bin/python -m pytest -q --numprocesses=auto --maxprocesses=4
INSTALLED := .venv/installed-werror-$(WERROR)

.PHONY: install demo test test-emulated emulated-build null-cuda test-full test-install test-versions wheel test-gpu bench bench-static static-build bench-accuracy bench-gpu gpu-build gpu-report fuzz fuzz-build surface lint format

install: $(INSTALLED)

.venv/tools:
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --upgrade pip
	.venv/bin/python -m pip install --quiet scikit-build-core cmake ninja torch torchvision
	touch $@

# trackers would bring opencv-python, which needs libGL and overwrites the headless OpenCV of the extra `dev`.
$(INSTALLED): .venv/tools pyproject.toml CMakeLists.txt $(wildcard cmake/*) $(filter-out tests/% examples/% benchmarks/%,$(NATIVE))
	$(VENV_TOOLS) python -m pip install --quiet --no-build-isolation --editable '.[$(EXTRAS)]' \
	  -C build-dir=build/dev -C cmake.define.ROIHEAD_WERROR=$(WERROR)
	.venv/bin/python -m pip install --quiet --no-deps 'trackers>=2.6,<3'
	touch $@

demo: install
	.venv/bin/python examples/demo.py build/demo

# Most tests use one core, so each core gets a process. A file's tests stay together, to share their exports.
test: install $(NULL_CUDA_IF_ABLE) $(STATIC_BUILD_IF_ABLE)
	$(PARALLEL_PYTEST) --dist=loadfile

TORCH_FOLDER := -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"

# The CUDA kernels and the adapters' CUDA branches, for the CPU and under the sanitizers. Under -j, `nice` lets this
# build take the core that pip and mypy leave idle.
emulated-build: .venv/tools
	$(VENV_TOOLS) cmake -S . -B build/emulated -G Ninja --log-level=WARNING -DROIHEAD_CUDA=EMULATED -DROIHEAD_WERROR=$(WERROR) \
	  -DROIHEAD_TORCH=ON -DTORCH_ROOT="$$(.venv/bin/python $(TORCH_FOLDER))" -DCMAKE_INSTALL_PREFIX=build/emulated/site
	nice -n 19 .venv/bin/cmake --build build/emulated --target install -- --quiet

# Python is not built with AddressSanitizer, so its runtime is preloaded, along with the C++ library whose exceptions
# it intercepts.
test-emulated: install emulated-build
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0:allocator_may_return_null=1 \
	  $(PARALLEL_PYTEST) --capture=sys -p no:faulthandler --emulated=build/emulated/site \
	  tests/emulation tests/ops tests/head tests/plugins tests/gpu tests/release $(TESTS)

# ONNX Runtime's real CUDA provider, and a CUDA runtime for it that needs no GPU. It is kept apart from .venv, whose
# ONNX Runtime has the same module name. Every CUDA function that it names and runtime.cpp lacks returns success.
NULL_CUDA := build/null-cuda
CUDA_PROVIDER := $(NULL_CUDA)/site/onnxruntime/capi/libonnxruntime_providers_cuda.so

null-cuda: $(NULL_CUDA)/libcuda.so.1 emulated-build

$(CUDA_PROVIDER): | .venv/tools
	.venv/bin/python -m pip install --quiet --no-deps --target $(NULL_CUDA)/site onnxruntime-gpu

$(NULL_CUDA)/libcuda.so.1: tests/null_cuda/runtime.cpp $(CUDA_PROVIDER)
	{ nm -Du $(CUDA_PROVIDER) | grep -oP ' \K(__)?cu\w+'; strings $(CUDA_PROVIDER) | grep -xP 'cudnn[A-Z]\w+'; } | sort -u | \
	  sed 's/.*/__attribute__((weak)) int &(void) { return 0; }/' > $(NULL_CUDA)/stubs.c
	nvcc -std=c++17 -shared -cudart=none -Xcompiler=-fPIC -Xlinker=-soname,libcuda.so.1 $< $(NULL_CUDA)/stubs.c -o $@
	for name in libcudnn.so libcudnn.so.9; do ln -sf libcuda.so.1 $(NULL_CUDA)/$$name; done

# The GPU targets install nothing and need no network: they use $(PYTHON) as it is, with CMake and nvcc, and build for
# the card at hand. If that Python has an editable roihead, they test that one.
# They leave out, by name, what needs a package that is missing, and WAIVE="tensorrt onnxruntime" leaves out runtimes
# that are there. GPU_FLAG=--rehearse runs them on a CPU.
GPU_ARCH ?= $(shell $(PYTHON) -c "import torch; print(*torch.cuda.get_device_capability(), sep='')")
GPU_FLAG ?= --cuda
STAGE_SECONDS ?= 540
GPU_SITE := $(CURDIR)/build/gpu/site
GPU_PATH := PYTHONPATH=$(GPU_SITE):$(CURDIR):$(CURDIR)/tests:$(CURDIR)/examples$${PYTHONPATH:+:$$PYTHONPATH}
GPU_PYTHON := python=$$($(PYTHON) -c "import sys; print(sys.executable)") && cd $(GPU_SITE) && $(GPU_PATH) "$$python"
GPU_TESTS = $(addprefix --waive=,$(WAIVE)) $(TESTS)
# CMake would look online for ONNX Runtime's headers, so it is not asked where there is no CUDA provider to load them.
ORT_PROVIDERS = $(shell $(PYTHON) -c "import onnxruntime; print(onnxruntime.get_available_providers())" 2>/dev/null)
GPU_ORT = $(if $(filter onnxruntime,$(WAIVE)),OFF,$(if $(findstring CUDA,$(ORT_PROVIDERS)),AUTO,OFF))

gpu-build:
	arch=$(GPU_ARCH); test -n "$$arch" || { echo "torch sees no GPU"; exit 1; }; \
	cmake -S . -B build/gpu -DROIHEAD_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=$$arch -DROIHEAD_TORCH=ON \
	  -DROIHEAD_ONNXRUNTIME=$(GPU_ORT) -DTORCH_ROOT="$$($(PYTHON) $(TORCH_FOLDER))"
	cmake --build build/gpu --parallel $$(nproc)
	rm -rf $(GPU_SITE) && mkdir -p $(GPU_SITE) && cp -r roihead $(GPU_SITE) && cp -r export $(GPU_SITE)/roihead
	cmake --install build/gpu --prefix $(GPU_SITE)/roihead

test-gpu: gpu-build
	$(GPU_PYTHON) -m pytest -q $(GPU_FLAG) $(addprefix $(CURDIR)/tests/,ops head gpu) $(GPU_TESTS)

bench-gpu: gpu-build
	$(GPU_PYTHON) -m benchmarks $(GPU_FLAG) --repeats 51 --output $(CURDIR)/build/bench-gpu.md $(BENCH)

# All three, in stages that each have a time limit and go on where they stopped. STAGES="build ops" runs a part.
gpu-report: export TEST_FLAGS = $(GPU_TESTS)
gpu-report:
	@$(GPU_PATH) $(PYTHON) -m benchmarks.gpu_report --stages $(STAGES) --limit $(STAGE_SECONDS) --site $(GPU_SITE) \
	  --results $(CURDIR)/build/gpu-report --output build/gpu-report.md --device-flag=$(GPU_FLAG) \
	  --test-flags="$$TEST_FLAGS" --benchmark-flags="$(BENCH)"

# libFuzzer, which needs Clang. `make -j2 fuzz` runs two at a time, and a finding's input is left in build/fuzz.
FUZZ_SECONDS ?= 600
FUZZ_FLAGS = -max_total_time=$(FUZZ_SECONDS) -timeout=20 -len_control=0 -max_len=512 -print_final_stats=1 \
  -artifact_prefix=build/fuzz/$@- $$(mkdir -p build/fuzz/$@ && echo build/fuzz/$@)
FAMILIES := pyramid sampling convolution selection overlap instances frames
ops_pyramid := ^pyramid|(oriented|quantised)_roi
ops_sampling := ^(roi_|ps_|legacy|affine|deform_roi|prroi)
ops_convolution := ^deform_columns
ops_selection := detections|proposals|valid_rows|match|_boxes$$
ops_overlap := nms|iou
ops_instances := mask|keypoints
ops_frames := frames

fuzz: $(addprefix fuzz-,$(FAMILIES) fields metadata)

fuzz-build: install
	$(VENV_TOOLS) cmake -S tests/fuzz -B build/fuzz -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=clang++
	.venv/bin/cmake --build build/fuzz -- --quiet

$(addprefix fuzz-,$(FAMILIES)): fuzz-%: fuzz-build
	ROIHEAD_FUZZ_OPS='$(ops_$*)' build/fuzz/fuzz_ops $(FUZZ_FLAGS)

fuzz-fields: fuzz-build
	build/fuzz/fuzz_plugin_fields -close_fd_mask=2 $(FUZZ_FLAGS)

fuzz-metadata: install
	.venv/bin/python -m pip install --quiet atheris
	.venv/bin/python tests/support/metadata_fuzz.py $(FUZZ_FLAGS)

surface: install
	PYTHONPATH=tests .venv/bin/python -m support.surface

test-full: install $(NULL_CUDA_IF_ABLE) $(STATIC_BUILD_IF_ABLE)
	$(PARALLEL_PYTEST) --dist=loadfile --durations=30 -m full_size --ignore=tests/install $(TESTS)

test-install: install
	$(VENV_TOOLS) python -m pytest -q -m full_size tests/install --ignore=tests/install/test_versions.py $(TESTS)

test-versions: install
	.venv/bin/python -m pytest -q -s -m full_size tests/install/test_versions.py $(TESTS)

# conda-forge's GCC builds against glibc 2.28, and its C++ library is linked in. It needs nvcc and TensorRT's headers.
CONDA ?= micromamba
MACHINE := $(shell uname -m)
TOOLCHAIN := $(CURDIR)/build/wheel/toolchain
WHEEL_CXX := $(TOOLCHAIN)/bin/$(MACHINE)-conda-linux-gnu-g++
CONDA_PLATFORM := linux-$(subst x86_64,64,$(MACHINE))

$(WHEEL_CXX):
	$(CONDA) create --yes --quiet --prefix $(TOOLCHAIN) --override-channels --channel conda-forge \
	  gxx_impl_$(CONDA_PLATFORM)=13 sysroot_$(CONDA_PLATFORM)=2.28

wheel: .venv/tools $(WHEEL_CXX)
	.venv/bin/python -m pip install --quiet auditwheel patchelf
	rm -rf build/wheel/plain dist/roihead-*.whl
	$(VENV_TOOLS) CXX=$(WHEEL_CXX) CUDAHOSTCXX=$(WHEEL_CXX) LDFLAGS=-static-libstdc++ python -m pip wheel --quiet \
	  --no-build-isolation --no-deps --wheel-dir build/wheel/plain -C build-dir=build/wheel/cmake \
	  $(foreach part,CUDA TORCH ONNXRUNTIME TENSORRT,-C cmake.define.ROIHEAD_$(part)=ON) .
	$(VENV_TOOLS) auditwheel repair --only-plat --plat manylinux_2_28_$(MACHINE) --wheel-dir dist \
	  --exclude libtorch_cpu.so --exclude libtensorrt_rtx.so.1 build/wheel/plain/*.whl

bench: install
	PYTHONPATH=examples .venv/bin/python -m benchmarks --docs docs

# Counts of the CUDA kernels' work, from a simulation of their machine code. It needs nvcc and no GPU.
# `make bench-static FLAGS="--only nms --kernels"` counts a part, launch by launch.
static-build: install
	.venv/bin/cmake --build build/dev --target sass_simulator roihead_simulated -- --quiet

bench-static: static-build
	.venv/bin/python -m benchmarks.static build/dev/static $(FLAGS)

# Whole training runs, which take hours. `make bench-accuracy ONLY="bccd nuclei"` runs a part.
bench-accuracy: install
	.venv/bin/python -m benchmarks.accuracy $(ONLY)

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	@.venv/bin/clang-format --dry-run --Werror $(NATIVE)
	mkdir -p build/typed/roihead && ln -sfn $(CURDIR)/export build/typed/roihead/export
	.venv/bin/mypy

format: install
	.venv/bin/ruff check --fix-only .
	.venv/bin/ruff format .
	@.venv/bin/clang-format -i $(NATIVE)
