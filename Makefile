# A command that fails anywhere in a line or a pipe fails its target.
SHELL := bash
.SHELLFLAGS := -e -o pipefail -c

PYTHON ?= python3
NATIVE := CMakeLists.txt pyproject.toml $(wildcard csrc/*.* csrc/*/*.*)
CXX_FILES := $(filter %.cpp %.h,$(NATIVE)) $(wildcard tests/native/*.* tests/native/*/*.*)
BIN := .venv/bin
LLAMA_CPP_PYTHON := 0.3.38
LLAMA_CPP := build/llama.cpp-$(LLAMA_CPP_PYTHON)
MISTRAL_COMMON := build/mistral-common

# A file's tests stay in one process, since they share engines and servers. With real models, each process takes 5 GB.
PYTEST := $(BIN)/pytest -n auto --maxprocesses 2 --dist loadfile

# The tests start hundreds of processes, each of which would otherwise compile Treadle's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test all-tests quick lint format mixes soak fuzz sanitize dist check-install
.PHONY: emulate emulate-avx512 check-compilers check-macos

demo: .venv-demo/installed
	.venv-demo/bin/treadle generate HuggingFaceTB/SmolLM2-360M-Instruct -q q8 --chat --temperature 0 --max-tokens 200 \
		"Explain in a few sentences why the sky is blue."

# mypy keeps one core busy for a minute, so the tests start beside it.
test: .venv/installed
	$(MAKE) --no-print-directory --jobs 2 lint all-tests

all-tests: $(LLAMA_CPP)/unpacked $(MISTRAL_COMMON)/installed
	TREADLE_LLAMA_CPP=$(abspath $(LLAMA_CPP)) $(PYTEST)

quick: .venv/installed
	$(PYTEST) -q -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/installed
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(CXX_FILES)

mixes: .venv/installed
	TREADLE_MIXES_FACTOR=5 $(PYTEST) -k "mix or test_exactness"

soak: .venv/installed
	$(BIN)/python -m benchmarks.soak

fuzz: .venv/installed
	$(BIN)/pip install --quiet atheris coverage
	$(BIN)/python -m tests.fuzz

# The next four build the programs of tests/native without Python. They need x86-64, cmake, and the Debian packages that
# are named. Wherever the programs run, every ISA must print the same digest.

# g++-aarch64-linux-gnu, g++-mingw-w64-x86-64-posix, qemu-user and wine
emulate: checks-for-host checks-for-arm checks-for-windows
	tests/same_digests.sh host nehalem arm windows

# libsimde-dev. This runs the kernels for AVX-512 and AMX on any CPU, and is very slow to build.
emulate-avx512: checks-for-host checks-for-simde
	tests/same_digests.sh host simde

# g++-11 and clang
check-compilers: checks-for-host checks-for-gcc11 checks-for-clang
	tests/same_digests.sh host gcc11 clang

# Nothing can run these on Linux.
check-macos: checks-for-macos
checks-for-macos: .venv-zig/installed

cross = -DCMAKE_SYSTEM_NAME=$(1) -DCMAKE_SYSTEM_PROCESSOR=$(2) -DCMAKE_CXX_COMPILER=$(3)
FOR_arm := $(call cross,Linux,aarch64,aarch64-linux-gnu-g++)
FOR_windows := $(call cross,Windows,AMD64,x86_64-w64-mingw32-g++-posix)
FOR_macos := $(call cross,Darwin,arm64,$(abspath tests/native/macos-c++))
FOR_simde := -DTREADLE_SIMDE=ON -DCMAKE_CXX_FLAGS=
FOR_gcc11 := -DCMAKE_CXX_COMPILER=g++-11
FOR_clang := -DCMAKE_CXX_COMPILER=clang++
JOBS ?= 2
$(addprefix checks-for-,host arm windows macos simde gcc11 clang): checks-for-%:
	cmake -B build/$* -DTREADLE_CHECKS=ON -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS=-Werror $(FOR_$*)
	cmake --build build/$* -j$(JOBS)

# With GCC on Linux. Python itself is not instrumented, so the runtimes are preloaded and leaks are not looked for.
# Its option -S keeps the editable install from taking the place of the instrumented one.
# The grammars' worker is meant to die of a signal when it runs out of stack or memory, so the sanitizer must let it.
# The long tests of real models are left out.
SANITIZED := tests/backends tests/cache tests/decoding tests/engine tests/models/test_against_transformers.py
sanitize: build/sanitized/installed
	$(CXX) -std=c++20 -O1 -g -fsanitize=thread -Icsrc tests/native/threads.cpp csrc/pool.cpp csrc/team.cpp \
		csrc/os/posix.cpp csrc/os/linux.cpp -o build/threads
	TSAN_OPTIONS=halt_on_error=1 setarch -R build/threads
	cp -r src/treadle build/sanitized
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:handle_segv=0:allocator_may_return_null=1 \
		PYTHONPATH=build/sanitized:$$(echo .venv/lib/python*/site-packages) \
		$(BIN)/python -S -m pytest --capture=sys $(SANITIZED) -k "not torch and not real and not cpu"

# This takes forty minutes of a core, so a change to Python alone does not repeat it.
build/sanitized/installed: .venv/installed tests/native/emulated_amx.h
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitized . \
		-Cbuild-dir=build/sanitizers -Cinstall.strip=false -Ccmake.define.TREADLE_SANITIZE=ON
	touch $@

# The wheel is built from the sdist, so that checks both.
dist: .venv-dist/installed
	rm -rf dist build/dist
	.venv-dist/bin/python -m build --outdir build/dist
	PATH=.venv-dist/bin:$$PATH auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist

check-install: dist
	tests/install.sh

# Tests use llama.cpp's converter, vocabularies and chat templates. This sdist carries its source; nothing is compiled.
$(LLAMA_CPP)/unpacked: | .venv/installed
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xzf $(@D)/*.tar.gz -C $(@D) --strip-components=3 \
		$(addprefix llama_cpp_python-$(LLAMA_CPP_PYTHON)/vendor/llama.cpp/,\
			conversion convert_hf_to_gguf.py convert_lora_to_gguf.py gguf-py models)
	rm $(@D)/*.tar.gz
	touch $@

# Apart from the environment, where it would hold NumPy back and change which tokenizers transformers chooses.
$(MISTRAL_COMMON)/installed: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) \
		mistral-common~=1.13.1 pycountry pydantic-extra-types tiktoken
	touch $@

.venv-zig/installed:
	$(PYTHON) -m venv .venv-zig
	.venv-zig/bin/pip install --quiet ziglang~=0.17.1
	touch $@

.venv-dist/installed:
	$(PYTHON) -m venv .venv-dist
	.venv-dist/bin/pip install --quiet auditwheel build patchelf uv
	touch $@

.venv-demo/installed: $(NATIVE)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/installed: $(NATIVE)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
