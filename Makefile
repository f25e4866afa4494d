PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXPERIMENTS := $(basename $(notdir $(wildcard experiments/*.yaml)))
REPORT_FILES := command.txt figure.png findings.txt report.html summary.csv

.PHONY: run test lint bench reports constraints

run: $(VENV)/.base
	$(BIN)/python -m logitlab strategy=map data=separable

test: $(VENV)/.dev
	$(BIN)/python -m pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks

# The studies run in outputs/, as logitlab overwrites no file that git put there. They resume; delete them to refit.
reports: $(VENV)/.base
	for name in $(EXPERIMENTS); do \
		$(BIN)/python -m logitlab experiment=$$name out=outputs/reports/$$name tracking=none && mkdir -p reports/$$name && \
		cp $(addprefix outputs/reports/$$name/,$(REPORT_FILES)) reports/$$name || exit 1; \
	done
	$(BIN)/python reports/index.py

constraints:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --no-header --no-annotate -o constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[$*]'
	touch $@
