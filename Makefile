# `make demo` and `make test` do all the set-up, in .venv. They need Python 3.11+ and a C++ compiler.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip --quiet

# The newest CUDA that the driver takes: 12 or 13, or nothing without a driver.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]*Version: *\([0-9]*\).*/\1/p' | head -1)
CUDA := $(if $(filter 12,$(DRIVER)),12,13)
GPU_EXTRA := $(if $(DRIVER),cupy$(CUDA),)
TEST_EXTRAS := $(or $(GPU_EXTRA),cu$(CUDA)),numba,jax,hdf5,tiff,zarr,dask

NATIVE := $(wildcard native/*/* src/gapless/*/*.h)
INSTALL := PATH="$(BIN):$$PATH" $(PIP) install --no-build-isolation --editable

.PHONY: demo test test-slow test-gpu bench check format coverage mutate sanitize soak package clean

demo: $(VENV)/.installed
	$(BIN)/gapless demo

test: $(VENV)/.tested
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: $(VENV)/.tested
	$(BIN)/pytest -q -n 2 -m "slow"

# In the environment of $(PYTHON), where gapless and the frameworks are already installed.
test-gpu:
	$(PYTHON) -m pytest -q -m "not slow" -p no:cacheprovider --require-gpu $(PYTEST_FLAGS)

# Counts the programs that tests start too. Fails below the share in .coveragerc.
coverage: $(VENV)/.tested
	$(BIN)/pytest -q -n 2 -m "not slow" --cov --cov-report=term:skip-covered

mutate: $(VENV)/.tested
	$(BIN)/python tools/mutate.py

sanitize: $(VENV)/.tested
	$(BIN)/python tools/sanitize.py

# Like test-gpu. Importing Numba orders every stream through one, so it gets a run of its own.
soak:
	$(PYTHON) tools/soak.py cupy cupy torch torch
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTHON) tools/soak.py numba jax cupy

bench: $(VENV)/.installed
	$(BIN)/gapless bench $(if $(GAPLESS_DATA),--data "$(GAPLESS_DATA)")

check: $(VENV)/.tested
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $$(git ls-files '*.h' '*.cpp' '*.cu' '*.cuh')

format: $(VENV)/.tested
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $$(git ls-files '*.h' '*.cpp' '*.cu' '*.cuh')

package:
	tools/package.sh

clean:
	rm -rf $(VENV) build dist

# An environment made with too old a Python would stay, and fail whatever PYTHON is passed next.
$(VENV)/.created: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "$(PYTHON) is not Python 3.11 or later. Name one, as in: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(PIP) install "pip>=25.1"
	$(PIP) install --group build
	touch $@

$(VENV)/.installed: $(VENV)/.created CMakeLists.txt $(NATIVE)
	$(INSTALL) ".$(if $(GPU_EXTRA),[$(GPU_EXTRA)])"
	touch $@

$(VENV)/.tested: $(VENV)/.created CMakeLists.txt $(NATIVE)
	$(INSTALL) ".[$(TEST_EXTRAS)]" --group test --group check "numba-cuda[cu$(CUDA)]"
	touch $@ $(VENV)/.installed
