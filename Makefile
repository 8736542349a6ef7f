PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(wildcard warpsmith/emulator/core/*)
SANITIZED = LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=tests
MINUTES ?= 60
# The tests start hundreds of interpreters, and vLLM's environment compiles only the modules that they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo demo-operator screenshot lint fuzz benchmarks test test-targets test-full test-install test-fleet test-model
.PHONY: test-processes test-sanitized test-aarch64 test-upstream test-vllm test-vllm-newest

setup: .venv/installed

# With the build tools in .venv, a later build of the core or of the wheel compiles only what has changed.
.venv/installed: $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")' \
		> .venv/build-requirements.txt
	$(BIN)/pip install --quiet --requirement .venv/build-requirements.txt cmake ninja
	$(BIN)/pip install --quiet --no-build-isolation --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/warpsmith optimize kda_decode

# The patches are model-written. This approves them unread, and installs the operator into build/ alone.
demo-operator: setup
	rm -rf build/demo && mkdir -p build/demo && cp -r examples/silu_quant build/demo
	$(BIN)/warpsmith new build/demo/silu_quant --from examples/silu_quant/definition.json \
		--workloads examples/silu_quant/workload.jsonl
	$(BIN)/warpsmith optimize build/demo/silu_quant --run-dir build/demo/run
	$(BIN)/warpsmith review build/demo/run --approve best
	$(BIN)/warpsmith export build/demo/run --format torch --out build/demo --allow-estimated
	$(BIN)/pip install --quiet --no-deps --target build/demo/site build/demo/*.whl
	PYTHONPATH=build/demo/site $(BIN)/python -c 'import warpsmith_ops; print(warpsmith_ops.silu_quant.default._schema)'

screenshot: setup
	$(BIN)/python docs/screenshot.py

# Many of these wait for a server or a signal, so three processes keep two cores busy.
test: setup
	$(BIN)/pytest --numprocesses 3 --dist worksteal --durations 25 -m 'not slow and not processes'

test-processes: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m processes

test-targets: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

test-full: setup
	$(BIN)/pytest --verbose --durations 0 tests/full

test-install: setup
	$(BIN)/pytest tests/install

test-fleet: setup
	$(BIN)/pytest tests/fleet

test-model: setup
	$(BIN)/pip install --quiet gguf
	$(BIN)/pytest tests/model

build/sanitized/installed: .venv/installed
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --upgrade --target build/sanitized . \
		--config-settings build-dir=build/sanitized-objects --config-settings cmake.define.WARPSMITH_SANITIZE=ON
	touch $@

test-sanitized: build/sanitized/installed
	$(SANITIZED) $(BIN)/pytest -p sanitized_core --capture=sys tests/emulator

test-aarch64: setup
	tests/emulator/aarch64.sh

fuzz: build/sanitized/installed
	$(SANITIZED) $(BIN)/python tests/emulator/fuzz.py $(MINUTES) $(FUZZERS)

.venv-vllm/installed: tests/vllm/requirements.txt
	test -x .venv-vllm/bin/pip || $(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet --no-compile --requirement $<
	touch $@

test-upstream: setup .venv-vllm/installed
	$(BIN)/pytest --numprocesses 2 tests/upstream

test-vllm: setup .venv-vllm/installed
	.venv-vllm/bin/pytest -c tests/vllm/pytest.ini tests/vllm

# It borrows torch and whatever else still fits from .venv-vllm, which saves 8 GB.
.venv-vllm-newest/installed: tests/vllm/requirements-newest.txt .venv-vllm/installed
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	.venv-vllm/bin/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	$(@D)/bin/pip install --quiet --no-compile --requirement $<
	touch $@

test-vllm-newest: setup .venv-vllm-newest/installed
	.venv-vllm-newest/bin/python -m pytest -c tests/vllm/pytest.ini tests/vllm -k '$(ONLY)'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror warpsmith/emulator/core/*
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

benchmarks: setup .venv-vllm/installed
	$(BIN)/python benchmarks/cutlass_examples.py "$${CUTLASS:?must name a checkout of NVIDIA/cutlass}"
	$(BIN)/python benchmarks/definitions.py "$${FLASHINFER:?must name a checkout of flashinfer-ai/flashinfer}/tests/trace/fi_trace_out"
	for script in emulator_speed flag_exchange all_reduce sentryward_ratio mutation wrong_kernels false_failures \
		upstream_kernels timing_model kernels verdict_time throughput large_run kills demo; do \
		$(BIN)/python benchmarks/$$script.py || exit; done
