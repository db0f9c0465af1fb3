PYTHON ?= $(shell scripts/find-python $$(cat .python-version))
VENV ?= .venv
BIN := $(VENV)/bin

IDENTIFY := -c 'import os, sys; print(os.path.realpath(sys.base_prefix), sys.version)'
WANTED := $(shell $(PYTHON) $(IDENTIFY) 2>/dev/null)
PRESENT := $(shell $(BIN)/python $(IDENTIFY) 2>/dev/null)

.PHONY: demo test lint benchmark

demo: $(VENV)/installed
	$(BIN)/fedcohort demo

test: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/installed-dev
	$(BIN)/python benchmarks/rounds.py

# An environment of another Python is rebuilt.
ifneq ($(PRESENT),$(WANTED))
.PHONY: $(VENV)/pyvenv.cfg
endif

$(VENV)/pyvenv.cfg:
	$(if $(WANTED),,$(error fedcohort needs Python 3.14 or later. Install it, or give PYTHON=/path/to/python))
	$(PYTHON) -m venv --clear $(VENV)

$(VENV)/installed: pyproject.toml $(VENV)/pyvenv.cfg
	@echo "Installing into $(VENV). It takes a few minutes, and the README gives its size."
	$(BIN)/pip install -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml $(VENV)/pyvenv.cfg
	@echo "Installing into $(VENV). It takes a few minutes, and the README gives its size."
	$(BIN)/pip install -e '.[dev]'
	touch $@ $(VENV)/installed
