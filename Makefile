VERSION := $(shell cat .python-version)
# The required Python if it is installed. Otherwise uv downloads one.
PYTHON ?= $(shell for name in python$(VERSION) python3 python; do \
	$$name -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")' 2>/dev/null \
	&& echo $$name && break; done)
CREATE_VENV = $(if $(PYTHON),$(PYTHON) -m venv,python3 -m venv .venv-uv \
	&& .venv-uv/bin/pip install uv && .venv-uv/bin/uv venv --clear --seed --python $(VERSION))
MISSING_PYTHON = { echo "hf_dwm needs Python $(VERSION), which could not be found or downloaded. \
Install it, and run: make PYTHON=/path/to/python$(VERSION)" >&2; exit 1; }
BIN := .venv/bin

.PHONY: demo test test-lowest lint

demo: .venv/installed
	rm -rf demo-output
	$(BIN)/hf-dwm demo --out demo-output

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# Every dependency at the lower bound that pyproject.toml declares.
test-lowest:
	$(CREATE_VENV) .venv-lowest || $(MISSING_PYTHON)
	grep -oE '"[a-z0-9_-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' > .venv-lowest/bounds.txt
	.venv-lowest/bin/pip install --editable ".[dev]" --constraint .venv-lowest/bounds.txt
	.venv-lowest/bin/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(CREATE_VENV) .venv || $(MISSING_PYTHON)
	$(BIN)/pip install --editable ".[dev]"
	touch $@
