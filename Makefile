VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup

.PHONY: setup demo test lint check check-soak sweep
.PRECIOUS: $(VENV)/triton-%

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
# The last run two at a time, because each Triton's tests mostly compile, on one core.
check: setup
	$(PYTEST) -m slow
	$(MAKE) --jobs 2 --output-sync check-triton-3.6.0 check-triton-3.7.1 check-triton-3.8.0 check-soak

check-triton-%: $(VENV)/triton-%
	export PYTHONPATH=$(abspath $<) && $(BIN)/python -c 'import triton; assert triton.__version__ == "$*"' && \
	$(PYTEST) -n 1 -m 'not slow or compiles and not other_targets' -k 'not ($(LEFT_OUT))' $(NEAR_TRITON)

NEAR_TRITON := tests/test_assembly.py tests/interpreter tests/test_language.py tests/test_declared.py \
	tests/test_versions.py
LEFT_OUT := every_tile_fits or cores_busy or fp8_gemm or routing
check-triton-3.6.0: LEFT_OUT := every_world or every_tile_fits or cores_busy
check-triton-3.6.0: NEAR_TRITON += tests/test_moe.py tests/test_quantize.py tests/test_scaled_matmuls.py \
	tests/test_split_k.py tests/iris/test_device.py tests/iris/test_operations.py tests/iris/test_tiles.py \
	tests/iris/test_tracing.py

check-soak: setup
	TILEWIRE_CHECK=1 $(BIN)/python benchmarks/soak.py --mode cpu --ranks 2 --calls 100

# Every architecture of transformers that has a plan, sharded and compared with the whole model.
sweep: setup
	$(BIN)/python benchmarks/architectures.py

$(VENV)/triton-%: | setup
	$(BIN)/pip install --quiet --no-deps --target $@ triton==$*
