# `make demo` and `make test` work on a new machine: they install into .venv.
# To use an environment that already has your Paddle: make demo PYTHON=python
PYTHON ?= .venv/bin/python
PADDLE := $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
SETUP := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/installed)
# PaddleFormers needs Paddle 3.3, which PyPI has for the CPU only.
TEST_SETUP := $(SETUP) $(if $(and $(SETUP),$(filter cpu,$(PADDLE))),.venv/paddleformers)
SOURCES := $(shell find csrc benchmarks tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

# One worker for each core, up to 8. WORKERS=0 runs the tests in one process.
WORKERS ?= $(shell cores=$$(env -u OMP_NUM_THREADS nproc); echo $$((cores < 8 ? cores : 8)))

.PHONY: demo test lint compile-cuda sanitize sanitize-gpu

demo: $(SETUP)
	@PYTHONPATH=$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) examples/demo.py

test: $(TEST_SETUP)
	$(PYTHON) -m pytest -q -n $(WORKERS) --dist loadgroup

lint: $(SETUP)
	$(PYTHON) -m pip install -q -r .ci/lint-requirements.txt
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))')/clang-format \
		--dry-run --Werror $(SOURCES)

compile-cuda: $(SETUP)
	$(PYTHON) setup_ops.py compile-cuda

sanitize: $(SETUP)
	$(PYTHON) tests/sanitize.py cpu

sanitize-gpu: $(SETUP)
	$(PYTHON) tests/sanitize.py gpu

.venv/installed: pyproject.toml
	python3 -m venv .venv
	.venv/bin/python -m pip install -q -e '.[$(PADDLE),test]'
	touch $@

# Its transformers needs Python 3.10.
.venv/paddleformers: .venv/installed .ci/paddleformers-requirements.txt
	if .venv/bin/python -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then \
		.venv/bin/python -m pip install -q --no-compile -r .ci/paddleformers-requirements.txt && \
		.venv/bin/python -m pip install -q --no-deps paddleformers==1.2.0; \
	fi
	touch $@
