VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup

.PHONY: setup demo test lint check sweep

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/tilewire bench gemm-all-reduce -r 4

test: demo
	$(PYTEST) -m 'not slow'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# What `test` leaves out: the slow tests, a short soak, and the Tritons that supported torches bring.
# On 3.7.1 the assembly tests that compile kernels of their own are left out, for time.
check: $(VENV)/oldest-triton $(VENV)/triton-3.7.1
	$(PYTEST) -m slow
	TILEWIRE_CHECK=1 $(BIN)/python benchmarks/soak.py --mode cpu --ranks 2 --calls 100
	PYTHONPATH=$(abspath $<) $(BIN)/python -c 'import triton; assert triton.__version__ == "3.6.0"'
	PYTHONPATH=$(abspath $<) $(PYTEST) -m 'kernels and not slow or compiles and not other_targets' -k 'not every_world'
	PYTHONPATH=$(abspath $(VENV))/triton-3.7.1 $(BIN)/python -c 'import triton; assert triton.__version__ == "3.7.1"'
	PYTHONPATH=$(abspath $(VENV))/triton-3.7.1 $(PYTEST) -m 'kernels and not slow or compiles and not other_targets' \
		-k 'not (every_tile_fits or cores_busy or fp8_gemm or routing)' \
		tests/test_assembly.py tests/interpreter tests/test_language.py tests/test_declared.py

# Every architecture of transformers that has a plan, sharded and compared with the whole model.
sweep: setup
	$(BIN)/python benchmarks/architectures.py

$(VENV)/oldest-triton: | setup
	$(BIN)/pip install --quiet --no-deps --target $@ triton==3.6.0

$(VENV)/triton-%: | setup
	$(BIN)/pip install --quiet --no-deps --target $@ triton==$*
