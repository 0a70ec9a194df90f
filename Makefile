PYTHON ?= python3
NATIVE := CMakeLists.txt pyproject.toml $(wildcard csrc/*.* csrc/*/*.*)
CXX_FILES := $(filter csrc/%,$(NATIVE)) $(wildcard tests/native/*.* tests/native/*/*.*)
BIN := .venv/bin

.PHONY: demo test lint format emulate

demo: .venv-demo/installed
	.venv-demo/bin/treadle generate HuggingFaceTB/SmolLM2-360M-Instruct -q q8 --chat --temperature 0 --max-tokens 200 \
		"Explain in a few sentences why the sky is blue."

test: lint
	$(BIN)/pytest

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

# On x86-64, with Debian's cmake, g++-aarch64-linux-gnu, libsimde-dev and qemu-user. Every ISA must print the same digest.
SAME_BITS := -DTREADLE_SAME_BITS=ON -DCMAKE_BUILD_TYPE=Release
ARM := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
emulate:
	cmake -B build/host $(SAME_BITS) && cmake --build build/host -j2
	cmake -B build/arm $(SAME_BITS) $(ARM) && cmake --build build/arm -j2
	cmake -B build/simde $(SAME_BITS) -DTREADLE_SIMDE=ON && cmake --build build/simde -j2
	build/host/same_bits > build/digests
	build/simde/same_bits | sed -n 's/portable/avx512_vnni on SIMDe/p' >> build/digests
	qemu-x86_64 -cpu Nehalem build/host/same_bits >> build/digests
	qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu build/arm/same_bits >> build/digests
	cat build/digests
	test "$$(cut -d' ' -f1 build/digests | sort -u | wc -l)" = 1

.venv-demo/installed: $(NATIVE)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/installed: $(NATIVE)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
