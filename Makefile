PYTHON ?= python3
MEMBERS := core $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml vendor_*/pyproject.toml))
MANIFESTS := $(addsuffix /pyproject.toml,$(MEMBERS))
TORCH := $(shell grep '^torch==' requirements-dev.txt)
TRITON := $(shell grep '^triton==' requirements-dev.txt)
HAS_NVIDIA = $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo yes)

# Packages are installed without bytecode, so each worker would otherwise compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint docs dist system-packages

## Installs opbench into .venv-run, and runs every op. `make run ARGS="rms_norm --mode bwd"` passes arguments.
run:
	test -d .venv-run || $(PYTHON) -m venv .venv-run
	.venv-run/bin/pip install -q $(TORCH) $(if $(HAS_NVIDIA),$(TRITON) '.[cuda]',.)
	.venv-run/bin/opbench run $(ARGS)

## Installs every package into .venv, then runs the linters and the tests, which also need nvcc and a C compiler.
## GPU tests need all of the GPU's time and memory.
test:
	$(MAKE) --no-print-directory -j2 lint system-packages
	OMP_NUM_THREADS=1 .venv/bin/pytest -q -n auto --dist worksteal -m 'not gpu' $(ARGS)
	$(if $(HAS_NVIDIA),.venv/bin/pytest -q -m gpu $(ARGS))

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --num-workers 2 $(addsuffix /src,$(MEMBERS)) scripts
	.venv/bin/lint-imports

## Builds the manual as a site in site/. A broken link fails it.
docs: .venv/installed
	.venv/bin/mkdocs build --strict

## Builds the wheel of every package into dist/.
dist:
	test -d .venv-dist || $(PYTHON) -m venv .venv-dist
	.venv-dist/bin/pip install -q hatchling
	.venv-dist/bin/python scripts/build_wheels.py dist

.venv/installed: requirements-dev.txt scripts/fetch_npu_schemas.py $(MANIFESTS)
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/pip install -q --no-compile -r requirements-dev.txt
	.venv/bin/pip install -q --no-compile --no-build-isolation $(TORCH) $(TRITON) $(addprefix -e ,$(MEMBERS))
	.venv/bin/pip install -q --no-compile --no-deps nvidia-cutlass==4.2.0.0  # Only its headers are used.
	.venv/bin/python scripts/fetch_npu_schemas.py
	touch $@

# The report's tests drive Chromium, and the cluster's need `ip`. Without root and apt, install them yourself.
system-packages:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && ! { command -v chromium && command -v ip; } >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends chromium iproute2 >/dev/null; \
	fi
