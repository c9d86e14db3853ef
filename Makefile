# Each target makes the virtual environment that it needs. PINS fixes versions in it, as in
#   make test PINS="torch==2.11.0 torchvision==0.26.0"
PYTHON ?= python3
PINS ?=

.PHONY: demo test lint bench

demo: .venv-demo/ready
	.venv-demo/bin/python -m bench.demo

test: .venv-test/ready
	.venv-test/bin/python -m pytest -n 2 $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

bench: .venv-bench/ready
	.venv-bench/bin/python -m pytest bench/test_models.py $(ARGS)

EXTRAS_test = [test]
EXTRAS_bench = [bench]

.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install $(PINS) --editable ".$(EXTRAS_$*)"
	touch $@
