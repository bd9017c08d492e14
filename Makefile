# Every target sets up what it needs in .venv. Only Python 3.11+ and make are required.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

OLDEST ?= build/oldest
WEB := gerewrite/viewer/web
PYTEST := pytest -q -n auto --maxprocesses 4 --dist worksteal

# The tests start Python many times, and without bytecode each start compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test pytest test-oldest fuzz lint lint-python proto viewer docs bench clean

demo: $(VENV)/.demo
	@mkdir -p build
	@echo "Before:"
	@$(BIN)/gerewrite info examples/shift.onnxtxt --graph
	@echo
	$(BIN)/gerewrite apply examples/shift.onnxtxt --plugin examples/abs_plugin.py --pass abs_before_add -o build/shift_abs.onnx
	@echo
	@echo "After:"
	@$(BIN)/gerewrite info build/shift_abs.onnx --graph

# For each edit: the checks of the Python code, and the tests that are not slow. It needs no browser and no download.
quick: lint-python
	$(BIN)/$(PYTEST) -m "not slow"

test: $(VENV)/.dev
	@$(MAKE) --no-print-directory --jobs 2 --keep-going lint pytest

pytest: $(VENV)/.dev
	$(BIN)/python tests/chromium.py
	$(BIN)/$(PYTEST) --durations 20

# The same tests, on the oldest release of each dependency that pyproject.toml allows.
test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python tests/chromium.py
	$(OLDEST)/bin/$(PYTEST)

# The long form of each search, and the differential tests against onnxruntime, for under an hour.
fuzz: $(VENV)/.dev
	GEREWRITE_FUZZ=20 $(BIN)/$(PYTEST) tests/testing tests/test_docs.py tests/passes/test_builtin_passes.py tests/rewrite/test_real_fusions.py
	GEREWRITE_FUZZ=20 $(BIN)/$(PYTEST) tests/ops/test_inference_against_runtime.py tests/ops/test_contrib_types.py tests/transforms/test_upgrading.py tests/passes/test_narrowing.py
	GEREWRITE_FUZZ=20 $(BIN)/$(PYTEST) tests/targets/test_lowering_rules.py tests/targets/test_unfusing.py tests/targets/test_ranks_and_integers.py
	GEREWRITE_FUZZ=20 $(BIN)/$(PYTEST) tests/passes/test_optimize_models.py tests/dialects/test_ascend_files.py
	PYTHONPATH=tests $(BIN)/python -m random_models --count 5000 --jobs 2

lint: lint-python
	@if command -v npm >/dev/null; then $(MAKE) --no-print-directory $(WEB)/node_modules && npm --prefix $(WEB) run --silent check; \
	else echo "npm is not installed, so the viewer's script is not checked"; test -z "$$CI"; fi

lint-python: $(VENV)/.dev
	$(BIN)/python proto/generate.py --check
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: $(VENV)/.dev
	$(BIN)/python proto/generate.py

viewer: $(WEB)/node_modules
	npm --prefix $(WEB) run build

docs: $(VENV)/.dev
	$(BIN)/python docs/reference.py > docs/api.md

bench: $(VENV)/.made
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[bench]'
	$(BIN)/python tests/chromium.py
	for each in start_up chain scaling optimizing families experts large_model decoding fusions deployed lowering proofs mutation_score dump_loading viewer; do $(BIN)/python benchmarks/$$each.py || exit; echo; done

clean:
	rm -rf $(VENV) build dist

# Debian's Python lacks ensurepip until python3-venv is installed; an outer pip can stand in for it.
$(VENV)/.made:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gerewrite needs Python 3.11+; try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || { $(PYTHON) -m venv --without-pip $(VENV) && $(PYTHON) -m pip --python $(BIN)/python install pip; }
	@touch $@

$(VENV)/.demo: pyproject.toml $(VENV)/.made
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[verify]'
	@touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.made
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ $(VENV)/.demo

# pip cannot resolve to the oldest releases, and uv can. The tests' own tools may be of any age.
$(OLDEST)/.installed: pyproject.toml $(VENV)/.made
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv venv --quiet --clear --seed --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct --editable '.[testing]'
	$(BIN)/uv pip install --quiet --python $(OLDEST) hatchling huggingface_hub opencv-python-headless playwright pytest-xdist sympy
	@touch $@

$(WEB)/node_modules: $(WEB)/package-lock.json
	npm --prefix $(WEB) ci --no-audit --no-fund
	@touch $@
