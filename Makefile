# Each target installs what it needs into .venv. ARGS goes to pytest: make bench ARGS="--peers=jax"

PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest
TESTS := $(PYTEST) -p no:benchmark --numprocesses=2
EMULATED := emulated,emulated_persistent,emulated_grid,emulated_block

PLATFORMS := $(CURDIR)/build/platforms
WINDOWS_PYTHON_VERSION ?= 3.14
WINDOWS := $(PLATFORMS)/win-64-$(WINDOWS_PYTHON_VERSION)
AARCH64 := $(PLATFORMS)/linux-aarch64-$(PYTHON_VERSION)
PLATFORM_TESTS := -m pytest -p no:cacheprovider --backends=fused tests/packaging/test_platform.py \
	tests/numpy_backend/test_elementary.py tests/equations/test_derivative_tails.py $(ARGS)
# Arguments: the environment's directory, its Python version, and its wheels' platform tags.
install_wheel = rm -rf $(1)/site && $(INSTALL) --target $(1)/site --python-version $(2) \
	$(addprefix --platform ,$(3)) --only-binary=:all: --ignore-requires-python --no-compile \
	--no-warn-conflicts . pytest
# Arguments: the environment's directory, its conda platform, and its packages.
create_environment = rm -rf $(1) && micromamba create --yes --prefix $(1) --platform $(2) \
	--override-channels --channel conda-forge $(3)

.PHONY: demo test test-jax test-slow test-cuda test-platforms test-windows test-aarch64 gpu-bundle lint bench speed-page reference

demo: .venv/demo.installed
	$(BIN)/python examples/digits.py

test: .venv/test.installed
	$(PYTEST) --quiet --doctest-modules src --ignore-glob='*/torch_*.py'
	$(TESTS) tests --ignore=tests/cuda --ignore=tests/jax_backend \
		--backends=fused,direct,strict,cupy $(ARGS)

# Separate, because XLA's compilations take almost as long as all of the other tests.
test-jax: .venv/test.installed
	$(TESTS) tests -m "(jax_backend or shared) and not slow" --backends=jax $(ARGS)

test-slow: .venv/test.installed
	$(TESTS) tests -m slow $(ARGS)

# Needs no GPU: the kernels are compiled with NVRTC, and run on an emulator that g++ builds.
test-cuda: .venv/test.installed
	$(TESTS) -m "(cuda or shared) and not slow" --backends=$(EMULATED) $(ARGS)

# The NumPy backend under Wine and qemu-user. docs/platforms.md lists what these need.
test-platforms: test-windows test-aarch64

# Python under Wine cannot open standard streams that are redirected to files, so they are pipes.
# Wine 8's C runtime and WMI lack functions that NumPy and Python call: load the environment's own
# ucrtbase, and disable wbemprox.
test-windows: SHELL := bash -o pipefail
test-windows: $(WINDOWS)/bcryptprimitives.dll | $(BIN)/python
	$(call install_wheel,$(WINDOWS),$(WINDOWS_PYTHON_VERSION),win_amd64) colorama
	true | WINEPREFIX=$(PLATFORMS)/wine WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;wbemprox=' \
		PYTHONPATH=$(WINDOWS)/site wine $(WINDOWS)/python.exe $(PLATFORM_TESTS) 2>&1 | cat

# With QEMU 7.2's SVE, NumPy's own matrix products are wrong.
test-aarch64: $(AARCH64)/environment.created | $(BIN)/python
	$(call install_wheel,$(AARCH64),$(PYTHON_VERSION),manylinux_2_28_aarch64 manylinux2014_aarch64)
	PYTHONPATH=$(AARCH64)/site qemu-aarch64 -cpu max,sve=off,sme=off,pauth=off \
		-L $(AARCH64)/aarch64-conda-linux-gnu/sysroot -E LD_LIBRARY_PATH=$(AARCH64)/lib \
		$(AARCH64)/bin/python $(PLATFORM_TESTS) tests/numpy_backend/test_bfloat16.py \
		-k "not emulated and not compile"

gpu-bundle: .venv/test.installed
	$(BIN)/python -m bench.gpu_bundle $(ARGS)

lint: .venv/lint.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench.installed
	$(PYTEST) --override-ini=testpaths=bench --benchmark-autosave --benchmark-quiet -rs $(ARGS)

# Writes the saved benchmarks into docs/speed.md and the README's chart.
speed-page: .venv/test.installed
	$(BIN)/python -m bench.report $(ARGS)

# Writes docs/reference.md from the docstrings.
reference: .venv/test.installed
	$(BIN)/python docs/generate_reference.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(WINDOWS)/environment.created:
	$(call create_environment,$(WINDOWS),win-64,python=$(WINDOWS_PYTHON_VERSION))
	@touch $@

$(WINDOWS)/bcryptprimitives.dll: tests/packaging/bcryptprimitives.def $(WINDOWS)/environment.created
	ld -m i386pep --shared --entry 0 --output $@ $<

$(AARCH64)/environment.created:
	$(call create_environment,$(AARCH64),linux-aarch64,python=$(PYTHON_VERSION) libstdcxx sysroot_linux-aarch64)
	@touch $@

.venv/demo.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[sklearn]"
	@touch $@

# One for each dependency group in pyproject.toml.
.venv/%.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[jax,onnx,plot,sklearn]" --group $*
	@touch $@
