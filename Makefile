PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PACKAGES := baguan.flows baguan.tasks baguan.models baguan.storage

.PHONY: demo test test-slow lint install

demo: $(VENV)/.installed
	$(BIN)/baguan run demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -m slow

# mypy and import-linter find the packages through a folder named baguan.
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .build && ln -sfn .. .build/baguan
	cd .build && $(BIN)/mypy --config-file ../pyproject.toml $(addprefix -p ,$(PACKAGES))
	cd .build && $(BIN)/lint-imports --config ../pyproject.toml

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
