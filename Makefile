# Each target makes the virtual environment that it needs. PINS fixes versions in it, as in
#   make test PINS="torch==2.11.0 torchvision==0.26.0"
# WITH_UV=1 installs with uv, in under half of pip's time. uv does not read pip's settings.
PYTHON ?= python3
PINS ?=
WITH_UV ?=

.PHONY: demo test lint bench

demo: .venv-demo/ready
	.venv-demo/bin/python -m bench.demo

test: .venv-test/ready
	.venv-test/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

bench: .venv-bench/ready
	.venv-bench/bin/python -m pytest bench/test_models.py bench/test_loops.py $(ARGS)

EXTRAS_demo = [demo]
EXTRAS_test = [test]
EXTRAS_bench = [bench,peers]

.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	$(if $(WITH_UV),.venv-$*/bin/python -m pip install uv)
	.venv-$*/bin/python -m $(if $(WITH_UV),uv) pip install $(PINS) --editable ".$(EXTRAS_$*)"
	touch $@
