PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc tests/emulation -name '*.h' -o -name '*.cpp' -o -name '*.cu*')

.PHONY: demo test fuzz install-check lint bench gpu-check

demo: .venv/installed
	$(BIN)/univfast demo --out univfast-demo

test: .venv/installed
	$(BIN)/python -m tests.emulation.run
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -rfEs -n auto

fuzz: .venv/installed
	$(BIN)/python -m tests.fuzz

install-check:
	PYTHON=$(PYTHON) tests/install.sh

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

bench: .venv/installed
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.run $(ARGS)

# Racecheck crashes on cuBLAS's float16 product, hence --no-cublas.
SANITIZED := tests/ops -q --no-cublas -k 'cuda and (leaves_its_input or near_duplicates or small_and_large)'
FAMILIES := topk content_sparsity fisher_vector region_pool region_scores rectify

# Needs no network: it builds against, and installs into, the environment that $(PYTHON) has.
gpu-check:
	CUDAARCHS=native $(PYTHON) -m pip install -q --no-index --no-deps --no-build-isolation -e .
	$(PYTHON) -c 'import torch, univfast._C as C; assert C.cuda and torch.cuda.is_available()'
	OMP_NUM_THREADS=2 $(PYTHON) -m pytest -q -n 8 -k cuda -m 'large or not large'
	for tool in memcheck racecheck; do PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
		compute-sanitizer --tool $$tool --kernel-name kns=univfast --error-exitcode 1 \
		$(PYTHON) -m pytest $(SANITIZED) || exit; done
	$(PYTHON) -m benchmarks.run $(FAMILIES) --device cuda --seconds 0.05
	$(PYTHON) -m benchmarks.run layers --device cuda --seconds 0.05 --skip torch.compile

.venv/installed: pyproject.toml CMakeLists.txt $(filter csrc/%,$(NATIVE))
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[dev,bench]'
	touch $@
