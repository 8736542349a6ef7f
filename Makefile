PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(wildcard warpsmith/emulator/core/*)

.PHONY: setup demo test test-vllm lint benchmarks

setup: .venv/installed

.venv/installed: $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/warpsmith optimize kda_decode

test: setup
	$(BIN)/pytest --numprocesses 2

.venv-vllm/installed: tests/vllm/requirements.txt
	test -x .venv-vllm/bin/pip || $(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet --requirement $<
	touch $@

test-vllm: setup .venv-vllm/installed
	.venv-vllm/bin/pytest -c tests/vllm/pytest.ini tests/vllm

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: setup
	for script in emulator_speed flag_exchange verdict_time demo; do $(BIN)/python benchmarks/$$script.py || exit; done
