PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each worker holds JAX and may hold Atari's weights, so more would cost laptops their memory.
WORKERS ?= 2
# Without bytecode, every process that a test starts would parse JAX and its kin again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint docs

# Whole games, as on the results page: the scores of shortened ones are too noisy to rise.
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)
demo: $(VENV)/.installed
	$(BIN)/jaxsaerl train pe-fcps-ncs --env atari:Bowling --frames 1M --schedule-frames 5M \
		--test-every 125k --test-episodes 2 --out $(DEMO)
	$(BIN)/jaxsaerl render $(DEMO)
	$(BIN)/jaxsaerl report $(DEMO)

test: $(VENV)/.installed
	$(BIN)/python -m pytest -q -n $(WORKERS) --dist loadfile

test-slow: $(VENV)/.installed
	$(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal -m slow -rs

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed
	$(BIN)/mkdocs build

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxsaerl needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --disable-pip-version-check --no-compile -c constraints.txt -e '.[dev]'
	touch $@
