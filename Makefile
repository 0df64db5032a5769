PYTHON ?= python3
BIN := .venv/bin
OLDEST_PYTHON ?= python3.10
OLDEST ?= .venv-oldest
ARM ?= .venv-arm
ARM_TESTS ?= tests/backends/cpu/products tests/backends/cpu/test_entry.py tests/functional/test_contract.py
BENCHMARKS ?= model_speed quantized startup traffic single_speed training_speed kernel_speed layer_speed count_speed meter_overhead

.PHONY: demo test test-oldest test-arm lint docs sweep bench

demo: .venv/demo
	$(BIN)/opcost demo

# Idle threads must sleep, as two processes share the cores.
test: .venv/development
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# The oldest Python, torch and dependencies that pyproject.toml allows. TESTS narrows the run.
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m pytest $(TESTS)

# The kernel and product tests on an emulated Arm CPU. Needs Debian's qemu-user.
test-arm: $(ARM)/installed
	PYTHONPATH=src $(ARM)/python -m pytest $(ARM_TESTS)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the API reference from the docstrings.
docs: .venv/demo
	$(BIN)/python -m tools.api_reference

# The long checks, of which `make test` runs a sample.
sweep: .venv/development
	$(BIN)/python -m pytest -m sweep
	$(BIN)/python -m tools.sweep_transformers
	$(BIN)/python -m tools.sweep_accuracy
	$(BIN)/python -m tools.sweep_functions
	$(BIN)/python -m tools.accuracy_table

# Rewrites the tables of docs/speed.md. Needs Linux, a C++ compiler for torch.compile, and an idle machine.
bench: .venv/benchmarks
	status=0; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

# Only opcost and its dependencies, in the versions that the tests use, so that `make test` can add to them.
.venv/demo: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint requirements-dev.txt -e .
	touch $@

.venv/development: pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements-dev.txt -e .
	@# Without its dependencies, one of which would replace the thop that the tests compare with.
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps ultralytics==8.4.190
	touch .venv/demo $@

.venv/benchmarks: .venv/development requirements-bench.txt
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements-bench.txt
	touch $@

$(OLDEST)/installed: pyproject.toml requirements-oldest.txt
	test -x $(OLDEST)/bin/python || $(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --disable-pip-version-check -r requirements-oldest.txt -e .
	touch $@

$(ARM)/installed: tools/install_arm.sh
	tools/install_arm.sh $(ARM)
	touch $@
