# Each target makes the virtual environment that it needs. PYTHON=python3.12 chooses the interpreter.
PYTHON ?= python3
VENV ?= .venv
CONFIG ?= ppo_cartpole

.PHONY: run test test-slow test-thorough lint test-suites bench rehearse docs

run: $(VENV)/installed
	$(VENV)/bin/jaxrl train $(CONFIG) $(ARGS)

test: $(VENV)/installed-dev
	$(VENV)/bin/pytest -q -n 2 --dist loadfile $(ARGS)

test-slow: $(VENV)/installed-dev
	$(VENV)/bin/pytest -q -n 2 -m "slow and not suites" $(ARGS)

test-thorough: $(VENV)/installed-dev
	$(VENV)/bin/pytest -q -n 2 -m thorough $(ARGS)

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The suites bring many packages and pins of their own, so they get their own environments.
# Brax's own envs need MuJoCo 3, and Warp and some of Playground's tasks need MuJoCo 4.
test-suites: $(VENV)-suites/installed $(VENV)-playground/installed
	$(VENV)-suites/bin/pytest -q -m suites -k "not every_task and not envpool and not warp" $(ARGS)
	$(VENV)-playground/bin/pytest -q -m suites -k "every_task or envpool or warp" $(ARGS)

bench: $(VENV)/installed-bench
	$(VENV)/bin/python bench/speed.py $(ARGS)

# Every part of the GPU's benchmark, on a CPU and at a tiny size.
rehearse: $(VENV)/installed-dev $(VENV)/installed-bench
	$(VENV)/bin/python bench/gpu.py --rehearse --out runs/rehearsal $(ARGS)

docs: $(VENV)/installed-dev
	$(VENV)/bin/python docs/reference.py
	$(VENV)/bin/python docs/api.py

%/bin/python:
	$(PYTHON) -m venv $*
.PRECIOUS: %/bin/python

$(VENV)/installed: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e ".[$*]"
	touch $@

$(VENV)-suites/installed: pyproject.toml | $(VENV)-suites/bin/python
	$(VENV)-suites/bin/python -m pip install -q -e ".[dev,brax,craftax,jumanji,navix,playground]"
	touch $@

$(VENV)-playground/installed: pyproject.toml | $(VENV)-playground/bin/python
	$(VENV)-playground/bin/python -m pip install -q -e ".[dev,playground]" envpool
	touch $@
