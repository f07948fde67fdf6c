# Each target sets up the environment that it needs, in .venv. `make gpu` uses PYTHON itself if that has the packages.
#
#   make gpu          check, time and train on a GPU, into gpu-report.md; ARGS="--minutes 9" is the time limit
#   make train        train a language model in FP8 and in bf16; ARGS="--help" lists the options
#   make mnist        the same for a digit classifier
#   make finetune     the same for a pretrained model from Hugging Face
#   make serve        train a language model in int8, freeze it, save it and serve it
#   make test         run the tests; ARGS goes to pytest
#   make test-all     the same with every layout and every kernel variant, which takes twice as long
#   make test-oldest  run the kernel tests on the oldest supported JAX, in .venv-oldest
#   make test-interop check quantized checkpoints against transformers; INTEROP_PYTHON names a Python that has it already
#   make lint         check style, types and the direction of imports
#
# PYTHON names the interpreter, and CUDA (cuda12, cuda13, or empty for none) the wheels, if the guess is wrong.

VENV := .venv
OLDEST_JAX := $(shell sed -n 's/.*"jax>=\([0-9.]*\).*/\1/p' pyproject.toml)
PYTEST := -m pytest -n 2 --dist loadfile --timeout 600

# Each candidate is run, since a pyenv shim is on PATH whether or not it works.
PYTHON ?= $(shell for name in python3 python python3.12 python3.13 python3.14 python3.15; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$name && break; done)

# CUDA 13 needs driver 580 and compute capability 7.5. A failing nvidia-smi prints its error on stdout.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, '/^[0-9]/ { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12"; exit }')

ifeq ($(CUDA),)
# Otherwise the CUDA plugin of the `offline` extra looks for a GPU, and prints a traceback.
export JAX_PLATFORMS ?= cpu
OLDEST_PLUGIN := "jax-cuda12-plugin==$(OLDEST_JAX); sys_platform == 'linux'"
endif

# A file $(VENV)/.has-a+b records that the extras a and b are installed.
TRAIN_EXTRAS := examples$(if $(CUDA),+$(CUDA))
TEST_EXTRAS := dev+examples+$(or $(CUDA),offline)
comma := ,
INSTALL = $(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[$(subst +,$(comma),$*)]'

.PHONY: test-environments gpu train mnist finetune serve test test-all test-oldest test-interop lint

gpu:
	@if $(or $(PYTHON),false) scripts/has_packages.py $(if $(CUDA),cuda); then python=$(PYTHON); else \
		$(MAKE) $(VENV)/.has-examples+$(or $(CUDA),offline) || exit; python=$(VENV)/bin/python; fi; \
	exec $$python -m scripts.first_gpu $(ARGS)

train: $(VENV)/.has-$(TRAIN_EXTRAS)
	$(VENV)/bin/python -m examples.train_lm $(ARGS)

mnist: $(VENV)/.has-$(TRAIN_EXTRAS)
	$(VENV)/bin/python -m examples.train_mnist $(ARGS)

finetune: $(VENV)/.has-$(TRAIN_EXTRAS)
	$(VENV)/bin/python -m examples.finetune $(ARGS)

serve: $(VENV)/.has-$(TRAIN_EXTRAS)
	$(VENV)/bin/python -m examples.serve_int8 $(ARGS)

test: $(VENV)/.has-$(TEST_EXTRAS)
	$(VENV)/bin/python $(PYTEST) $(ARGS)

test-all: $(VENV)/.has-$(TEST_EXTRAS)
	$(VENV)/bin/python $(PYTEST) --exhaustive $(ARGS)

test-oldest: $(VENV)-oldest/.has-$(TEST_EXTRAS)
	$(VENV)-oldest/bin/python $(PYTEST) tests/kernels $(ARGS)

test-interop: $(VENV)/.has-$(TEST_EXTRAS) $(if $(INTEROP_PYTHON),,$(VENV)/.has-interop)
	$(VENV)/bin/python $(PYTEST) tests/interop --interop-python $(or $(INTEROP_PYTHON),$(VENV)/bin/python) $(ARGS)

test-environments: $(VENV)/.has-$(TEST_EXTRAS) $(VENV)-oldest/.has-$(TEST_EXTRAS)

lint: $(VENV)/.has-dev+examples
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/.created $(VENV)-oldest/.created:
	$(if $(PYTHON),,$(error Found no Python 3.12 or newer on PATH. Install one, or name it: make PYTHON=/path/to/python))
	$(PYTHON) -m venv --clear $(@D)
	@touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.created
	$(INSTALL)
	@touch $@

$(VENV)-oldest/.has-%: pyproject.toml $(VENV)-oldest/.created
	$(INSTALL) jax==$(OLDEST_JAX) $(OLDEST_PLUGIN)
	@touch $@
