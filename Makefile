PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

# Prints the instruction sets that this CPU runs, the best first.
SETS = $(BIN)/python -c 'from layerkit._core import native; print(*native.instruction_sets())'
REPLAY = cmake -S . -DLAYERKIT_REPLAY=ON
JAXLIB = $(shell $(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)')
PYTEST = $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal
JOBS = $(shell getconf _NPROCESSORS_ONLN)

.PHONY: demo test test-optimized test-slow lint docs bench gpu-programs sanitize aarch64 macos

demo: $(VENV)/.has-demo
	$(BIN)/python examples/brain_mri.py $(ARGS)

test: $(VENV)/.has-test
	$(PYTEST) --optimized=none --ignore=tests/examples $(ARGS)

# The examples, which train, and a part of the other tests again, with the compiler that users get.
test-optimized: $(VENV)/.has-test
	$(PYTEST) -m 'optimized and not slow' $(ARGS)

test-slow: $(VENV)/.has-slow
	$(PYTEST) -m slow --ignore=tests/interop $(ARGS)
	PYTHONPATH=$(VENV)/transformers $(PYTEST) -m slow tests/interop $(ARGS)

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(shell find csrc tests -name '*.cc' -o -name '*.h')

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.scaling)

# Installs XLA's GPU compiler beside the venv. It needs no GPU.
gpu-programs: $(VENV)/.has-test
	test -d build/cuda-$(JAXLIB) || $(BIN)/pip install --no-deps --target build/cuda-$(JAXLIB) \
		jax-cuda12-pjrt==$(JAXLIB) jax-cuda12-plugin==$(JAXLIB) nvidia-cuda-nvcc-cu12
	PYTHONPATH=build/cuda-$(JAXLIB) $(BIN)/python -m benchmarks.gpu_programs $(ARGS)

sanitize: build/calls
	$(REPLAY) -B build/sanitize \
		-DCMAKE_CXX_FLAGS='-Og -g1 -fsanitize=address,undefined -fno-sanitize-address-use-after-scope -fno-sanitize-recover=all'
	set -e; for set in $$($(SETS)) wide; do \
		cmake --build build/sanitize --parallel $(JOBS) --target kernels_$$set; \
		build/sanitize/kernels_$$set build/calls; \
	done

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
aarch64: build/calls
	$(REPLAY) -B build/aarch64 -DCMAKE_BUILD_TYPE=Release -DCMAKE_EXE_LINKER_FLAGS=-static \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake --build build/aarch64 --parallel $(JOBS) --target kernels_baseline
	qemu-aarch64 build/aarch64/kernels_baseline build/calls

# Only compiles and links, with Zig's Clang and its copy of Apple's headers.
macos: $(VENV)/.has-test
	$(BIN)/pip install ziglang==0.16.0
	cmake -S . -B build/macos \
		-DCMAKE_CXX_COMPILER='$(abspath $(BIN))/python;-m;ziglang;c++;-target;aarch64-macos.11.0' \
		-DCMAKE_BUILD_TYPE=Release -DCMAKE_COMPILE_WARNING_AS_ERROR=ON \
		-DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=arm64 -DCMAKE_INSTALL_NAME_TOOL=true \
		-DPython_EXECUTABLE=$(abspath $(BIN))/python
	cmake --build build/macos --parallel $(JOBS) --target kernels_baseline

# The kernel calls of the tests, random geometries among them, with results that the tests checked.
build/calls: $(VENV)/.has-test
	rm -rf $@ $@.new
	$(PYTEST) --optimized=none -p tests.replay.record \
		--record-to=$@.new -k "$$($(SETS) | cut -d' ' -f1)" tests/conv3d tests/norm tests/recurrent \
		tests/acceleration/test_fusion.py tests/graph/test_attention.py tests/graph/test_row_norm.py
	mv $@.new $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each marker stands for layerkit, with its kernels freshly built, and one of its extras.
$(VENV)/.has-demo: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --editable '.[demo]'
	touch $@

$(VENV)/.has-docs: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable '.[docs]'
	touch $@

$(VENV)/.has-test: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --editable '.[test,lint,docs]'
	@# These ask for torchvision or timm, which the tests do not need and which fail beside
	@# PyTorch's CPU build. zennit-crp asks for an older Zennit.
	$(BIN)/pip install --no-deps zennit==0.5.1 zennit-crp==0.6.0 \
		monai==1.6.2 dynamic-network-architectures==0.4.4
	touch $@ $(VENV)/.has-demo $(VENV)/.has-docs

$(VENV)/.has-slow: $(VENV)/.has-test
	@# It needs an older tokenizers than the examples do, so it gets a folder of its own.
	$(BIN)/pip install --upgrade --target $(VENV)/transformers transformers
	$(BIN)/pip install lightning==2.6.6
	@# Only their data is used: a pretrained network, and a scan of a head.
	$(BIN)/pip install --no-deps deepbet==1.0.2 pydeface==2.1.0
	touch $@

$(VENV)/.has-bench: $(VENV)/.has-test
	$(BIN)/pip install --editable '.[bench]'
	@# OpenVINO's one other dependency is its telemetry.
	$(BIN)/pip install --no-deps openvino==2026.5.1
	touch $@
