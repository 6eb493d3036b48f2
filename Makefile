PYTHON ?= python3
BIN := .venv/bin
OLDEST := $(CURDIR)/build/oldest-torch
NATIVE := $(shell find csrc tests/emulation tests/qemu -name '*.h' -o -name '*.cpp' -o -name '*.cu*')

.PHONY: demo test barrier-check test-oldest fuzz arm-check old-x86-check compiler-check wheels install-check lint docs bench gpu-check

demo: .venv/installed
	$(BIN)/univfast demo --out univfast-demo

test: .venv/installed
	$(BIN)/python -m tests.emulation.run -n auto
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -rfEs -n auto

# On the other size of card, so that the tests also get the other order of threads.
barrier-check: .venv/installed
	$(BIN)/python -m tests.emulation.run --emulate=sm_86 -p tests.emulation.barriers

# The oldest torch and torchvision shadow the environment's own. All else is borrowed from it: the
# built extension, which shows that one binary serves both, and NVIDIA's libraries, which are large.
test-oldest: .venv/installed $(OLDEST)/installed
	PYTHONPATH=$(OLDEST) $(BIN)/python -c 'import torch; assert "$(OLDEST)" in torch.__file__'
	PYTHONPATH=$(OLDEST) OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -rfEs -n auto \
		tests/ops tests/nn tests/common/test_modules.py

fuzz: .venv/installed
	$(BIN)/python -m tests.fuzz

arm-check: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.qemu.run --cpu neoverse-n1 $(ARGS)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.qemu.run --cpu cortex-a53 $(ARGS)

old-x86-check: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.qemu.run --cpu Haswell $(ARGS) tests/ops/test_fuzz.py tests/ops/test_rules.py
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.qemu.run --cpu Nehalem $(ARGS) tests/ops/test_fuzz.py tests/ops/test_rules.py

# The oldest compilers, and the nearest to a Mac's that Linux has. Unoptimised, to be quick.
COMPILERS := g++-11 clang++-16 'clang++-19 -stdlib=libc++' 'clang++-19 --target=aarch64-linux-gnu'
compiler-check: .venv/installed
	for compiler in $(COMPILERS); do folder="build/$$(echo $$compiler | tr ' =' __)"; \
		CXX=$$compiler CXXFLAGS=-Werror $(BIN)/cmake -S tests/qemu -B $$folder \
		&& $(BIN)/cmake --build $$folder --parallel $$(nproc) || exit; done

wheels: .venv/installed
	$(BIN)/python tools/wheels.py $(ARGS)

install-check:
	PYTHON=$(PYTHON) tests/install.sh

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

docs: .venv/installed
	$(BIN)/zensical build --strict --clean

bench: .venv/installed
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.run $(ARGS)

# Needs no network: it builds against, and installs into, the environment that $(PYTHON) has.
gpu-check:
	$(PYTHON) -m pip install -q --no-index --no-deps --no-build-isolation -Cbuild-dir=build/gpu -e .
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

.venv/installed: pyproject.toml CMakeLists.txt $(filter csrc/%,$(NATIVE))
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[dev,bench,docs]'
	touch $@

$(OLDEST)/installed: pyproject.toml | .venv/installed
	rm -rf $(OLDEST)
	$(BIN)/pip install -q --no-deps --no-compile --target $(OLDEST) \
		$$(grep -oE 'torch(vision)?>=[0-9.]+' pyproject.toml | sed 's/>=/==/')
	touch $@
