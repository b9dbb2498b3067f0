PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadgroup

# Most tests start Python afresh, which is slow if it may not keep its bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-slow test-hosts lint wire bench

setup: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[azure,bedrock,kubernetes,vertex]' --group dev
	touch $@

demo: setup
	$(BIN)/farhand demo

test: setup
	$(PYTEST)

test-slow: setup
	$(BIN)/uv pip install --quiet --python $(BIN)/python --group llama
	$(PYTEST) -m slow --durations 25

test-hosts: setup
	scripts/test-hosts

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	scripts/check-wire

bench: setup
	$(BIN)/uv pip install --quiet --python $(BIN)/python --group bench
	$(BIN)/python -m benchmarks $(ARGS)

wire: setup
	scripts/generate-wire
