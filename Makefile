PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PYTEST := -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: check demo test test-slow test-emulated test-versions test-install lint bench sweep gpu

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

demo: $(VENV)/.has-demo
	$(BIN)/python examples/train_digits.py

test: $(VENV)/.has-test $(VENV)/.has-others $(VENV)/.has-stacks $(VENV)/.has-plot
	$(BIN)/python $(PYTEST)

check: $(VENV)/.has-test
	$(BIN)/optim-compile check

test-slow: $(VENV)/.has-test $(VENV)/.has-deepspeed
	$(BIN)/python -m pytest -q -m slow

# Every config on the emulated card and for every kind of card, then Triton's other tests in both warp orders.
test-emulated: $(VENV)/.has-test $(VENV)/.has-others
	$(BIN)/python -m pytest -q -n 2 -m "" tests/runtime/test_emulated_steps.py tests/lowerings/test_triton_binaries.py
	for order in forwards backwards; do $(BIN)/python $(PYTEST) -k triton --emulate=$$order || exit; done

# The oldest torch on the oldest Python, and the newest on a recent one.
test-versions: test-torch-2.11-python-3.10 test-torch-2.16-python-3.13

test-torch-%: $(VENV)/.has-dev
	$(BIN)/uv venv --quiet --allow-existing --python $(lastword $(subst -, ,$*)) .venv-$*
	$(BIN)/uv pip install --quiet --python .venv-$* "torch==$(firstword $(subst -, ,$*)).*" --editable ".[test]"
	.venv-$*/bin/python $(PYTEST)

# What users install: a wheel of the working tree, and the last commit through git.
test-install: $(VENV)/.has-test
	rm -rf build
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/wheel .
	$(BIN)/python -m pip install --quiet --no-deps --target build/from-wheel build/wheel/*.whl
	$(BIN)/python -m pip install --quiet --no-deps --target build/from-git "git+file://$(CURDIR)"
	cd build/from-wheel && $(BIN)/python - < ../../tests/installed_smoke.py
	cd build/from-git && $(BIN)/python - < ../../tests/installed_smoke.py

# mypy and import-linter cannot follow the package-dir mapping, so they read a copy in the wheel's layout.
lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -R optim_compile build/typed/ && cp -R lowerings polyfills build/typed/optim_compile/
	cd build/typed && $(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p optim_compile
	cd build/typed && $(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml

bench: $(VENV)/.has-test $(VENV)/.has-others $(VENV)/.has-bench
	$(BIN)/python benchmarks/first_step.py
	$(BIN)/optim-compile bench all --params rl mobilenet lora resnet50 gpt2 --paths default torch-compiled
	$(BIN)/python benchmarks/traced_step.py
	$(BIN)/python benchmarks/whole_update.py
	$(BIN)/python benchmarks/procedures.py
	$(BIN)/python benchmarks/host_time.py
	$(BIN)/python benchmarks/fewer_bytes.py --plot docs/fewer-bytes.svg
	$(BIN)/python benchmarks/narrow_training.py
	$(BIN)/python benchmarks/narrow_training.py distilgpt2

sweep: $(VENV)/.has-others $(VENV)/.has-bench
	$(BIN)/python benchmarks/sweep.py

# Installs nothing: it takes the virtual environment if there is one, and else $(PYTHON) as it is.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/gpu.py
