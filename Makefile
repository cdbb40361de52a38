# Each target makes the environment that it needs: with uv if that is installed, or else with venv and pip.
PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
# In an iCloud folder, macOS hides all that is under a name with a leading dot, and Python skips a hidden .pth file.
# So a new .venv is a link, to a folder whose name also keeps iCloud from syncing it.
VENV := $(or $(realpath .venv),venv.nosync)
# Without the user's saved settings.
PLAIN_PYTHON := XDG_CONFIG_HOME=/dev/null $(BIN)/python
DEMO := build/K-EXAONE-demo
GRANITE := build/granite
PIP_INSTALL := $(if $(shell command -v uv),uv pip install --compile-bytecode --python $(BIN)/python,$(BIN)/pip install) --quiet

.PHONY: install demo test page kernels lint reference granite

install: .venv/installed

.venv/installed: pyproject.toml
	if command -v uv >/dev/null; then \
		uv venv --quiet --allow-existing "$(VENV)"; \
	else \
		$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=, or install uv")' && \
		$(PYTHON) -m venv "$(VENV)"; \
	fi
	test -e .venv || ln -sfn venv.nosync .venv
	$(PIP_INSTALL) -e '.[test,lint]'
	touch $@

demo: install
	rm -rf $(DEMO)
	$(PLAIN_PYTHON) convert.py --mlx-path $(DEMO)
	$(PLAIN_PYTHON) generate.py --model $(DEMO) --no-server --num-draft-tokens 3 --prompt "Which one is bigger, 3.9 vs 3.12?" < /dev/null

# The tests start many processes, none of which should have to compile the package again.
test: install
	$(BIN)/python -m compileall -q exaone_mlx tests tools
	$(BIN)/python -m pytest -q --disable-plugin-autoload -p xdist --numprocesses $(WORKERS) --dist loadfile

.venv/page-installed: .venv/installed
	$(PIP_INSTALL) -e '.[page]'
	touch $@

# The server's page, in a browser: chromium on PATH, or the program that CHROMIUM names.
page: .venv/page-installed
	$(BIN)/python -m pytest -q -o addopts= tests/page

.venv/kernels-installed: .venv/installed
	$(PIP_INSTALL) -e '.[kernels]'
	touch $@

# On a GPU if there is one; otherwise under the emulator, which needs g++ and clang 19 or later.
# MODEL=FOLDER also has that conversion answer a question with every kernel on. `make granite` makes one.
kernels: .venv/kernels-installed
	EXAONE_MLX_TEST_MODEL='$(MODEL)' $(BIN)/python -m pytest -q -o addopts= tests/kernels

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform darwin
	$(BIN)/mypy --platform linux
	$(BIN)/lint-imports --no-cache --no-logo

# torch is large and is no dependency, so the comparison with transformers has its own environment.
.venv-reference/installed: pyproject.toml
	$(PYTHON) -m venv .venv-reference
	.venv-reference/bin/pip install --quiet torch==2.13.0 filelock pytest threadpoolctl -e .
	touch $@

reference: .venv-reference/installed
	.venv-reference/bin/python -m pytest -q -o addopts= tests/reference

# A trained 1.3B MoE in K-EXAONE's architecture: a download of 2.7 GB, rewritten in torch and then converted.
# Calibration takes minutes, and CONVERT_FLAGS=--no-calibration leaves it out.
granite: $(GRANITE)/config.json

$(GRANITE)-source/config.json: | .venv-reference/installed
	rm -rf $(@D)
	.venv-reference/bin/python -m tools.models.granite_as_exaone $(@D)

$(GRANITE)/config.json: | $(GRANITE)-source/config.json .venv/installed
	$(PLAIN_PYTHON) convert.py --hf-path $(GRANITE)-source --mlx-path $(@D) $(CONVERT_FLAGS)
