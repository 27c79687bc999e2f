PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/.installed
	$(BIN)/snakemake --cores 8

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile workflow examples
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.installed

# Its own environment: the plugins and test tools of the other would slow Snakemake's start.
bench:
	$(PYTHON) -m venv build/peers
	build/peers/bin/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	build/peers/bin/pip uninstall --quiet --yes torchvision  # LitData asks for it; it breaks beside a CPU torch.
	$(PYTHON) -m venv build/tokenizers-1
	build/tokenizers-1/bin/pip install --quiet datasets 'tokenizers>=1'
	PREPAD_TOKENIZERS_1_PYTHON=$(CURDIR)/build/tokenizers-1/bin/python build/peers/bin/python -m benchmarks '$(ONLY)'
