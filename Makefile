VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup

.PHONY: setup demo test lint check check-triton-3.6 check-triton-3.7 check-soak sweep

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
check: $(VENV)/triton-3.6.0 $(VENV)/triton-3.7.1
	$(PYTEST) -m slow
	$(MAKE) --jobs 2 --output-sync check-triton-3.6 check-triton-3.7 check-soak

# These run side by side, because each Triton's tests end on one core that compiles.
check-triton-3.6: $(VENV)/triton-3.6.0
	$(call with_triton,3.6.0) -k 'not (every_world or every_tile_fits or cores_busy)' $(NEAR_TRITON) \
		tests/test_moe.py tests/test_quantize.py tests/test_scaled_matmuls.py tests/test_split_k.py \
		tests/iris/test_device.py tests/iris/test_operations.py tests/iris/test_tiles.py tests/iris/test_tracing.py

check-triton-3.7: $(VENV)/triton-3.7.1
	$(call with_triton,3.7.1) -n 1 -k 'not (every_tile_fits or cores_busy or fp8_gemm or routing)' $(NEAR_TRITON)

check-soak: setup
	TILEWIRE_CHECK=1 $(BIN)/python benchmarks/soak.py --mode cpu --ranks 2 --calls 100

NEAR_TRITON := tests/test_assembly.py tests/interpreter tests/test_language.py tests/test_declared.py
with_triton = export PYTHONPATH=$(abspath $(VENV))/triton-$1 && \
	$(BIN)/python -c 'import triton; assert triton.__version__ == "$1"' && \
	$(PYTEST) -m 'not slow or compiles and not other_targets'

# Every architecture of transformers that has a plan, sharded and compared with the whole model.
sweep: setup
	$(BIN)/python benchmarks/architectures.py

$(VENV)/triton-%: | setup
	$(BIN)/pip install --quiet --no-deps --target $@ triton==$*
