PYTHON ?= python3
VENV ?= .venv
# To choose a build of PyTorch, for example: make test TORCH=torch==2.13.0
TORCH ?= torch
# The tests start hundreds of Pythons, each of which would compile this package and pytest's plugins again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint clean

demo: $(VENV)/.installed
	$(VENV)/bin/python fixtures/demo.py

test: $(VENV)/.installed
	$(VENV)/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet '$(TORCH)'
	$(VENV)/bin/python -m pip install --quiet --editable '.[cuda,triton,ray,dev]'
	touch $@

clean:
	rm -rf $(VENV) dist reports/kernelpro
