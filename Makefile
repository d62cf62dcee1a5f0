PYTHON ?= python3
TORCH := torch==2.13.0
# Every dependency and extra at the oldest version that pyproject.toml declares.
OLDEST := $(shell sed -n '/^dependencies/,/^test = /p' pyproject.toml | grep -o '"[a-z-]*>=[0-9.]*' | tr -d '"' | sed 's/>=/==/')
OLDEST_TORCH := $(patsubst torch==%,%,$(filter torch==%,$(OLDEST)))
QUICK := not (hub or browser or servers or more or slow)
VERSION_TESTS := tests/backends/test_parity.py tests/capturing/test_capture.py tests/strategies/test_choices.py \
	tests/record tests/auditing/test_tables.py tests/render/test_answers.py tests/widget/test_findings.py \
	tests/widget/test_opening.py::test_ipywidgets_7_in_the_classic_notebook \
	"tests/test_docs.py::test_the_examples_print_what_the_page_shows[README.md]"

.PHONY: demo servers test test-more test-slow test-oldest lint

demo: .venv/ready
	.venv/bin/beamviz lab $(LAB)

test: .venv/ready
	.venv/bin/pytest -n 2 -m "$(QUICK)" $(or $(ARGS),tests)

test-more: .venv/ready
	.venv/bin/pytest -n 2 -m "(hub or browser or servers or more) and not slow"

test-slow: .venv/ready
	.venv/bin/pytest -n 2 -m slow tests

# Each needs a prefix of its own, since Ollama's runner crashes on llama.cpp's libraries.
servers:
	micromamba create -y -q -p $(CURDIR)/.servers/llama -c conda-forge 'llama.cpp=*=cpu*'
	micromamba create -y -q -p $(CURDIR)/.servers/ollama -c conda-forge 'ollama=*=cpu*'

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# These releases of generate cannot run a beam search on Mamba, and a test checks that it is refused.
test-oldest: .venv-oldest/ready
	PATH="$(CURDIR)/.venv-oldest/bin:$$PATH" pytest -n 2 $(or $(ARGS),$(VERSION_TESTS)) -k "not chat_messages and not mamba"

# Only conda-forge has a small CPU build of that torch. nbclassic is a front end for ipywidgets 7.
.venv-oldest/ready: pyproject.toml
	rm -rf $(@D)
	micromamba create -y -q -p $(CURDIR)/$(@D) -c conda-forge python=3.11 pip 'pytorch-cpu=$(OLDEST_TORCH)'
	$(@D)/bin/python -m pip install $(filter-out torch==%,$(OLDEST)) --editable . \
		hypothesis nbclassic nbval playwright pytest pytest-xdist
	touch $@

.venv/ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(@D)
	@echo "Installing torch. On Linux, its default build is a download of some gigabytes."
	$(@D)/bin/python -m pip install $(TORCH) || $(@D)/bin/python -m pip install "torch>=2.9,<3" || { \
		echo "pip got no torch 2.9 or later. There is none for Intel Macs, macOS before 14, or a Python newer than torch."; exit 1; }
	$(@D)/bin/python -m pip install --editable ".[test]"
	touch $@
