PYTHON ?= python3
NATIVE := CMakeLists.txt pyproject.toml $(wildcard csrc/*.* csrc/*/*.*)
CXX_FILES := $(filter csrc/%,$(NATIVE))
BIN := .venv/bin

.PHONY: demo test lint format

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

.venv-demo/installed: $(NATIVE)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/installed: $(NATIVE)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
