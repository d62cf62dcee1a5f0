PYTHON ?= python3
TORCH := torch==2.13.0
OLDEST := transformers==5.17.0

.PHONY: demo test lint test-oldest

demo: .venv/ready
	.venv/bin/beamviz lab $(LAB)

test: .venv/ready
	.venv/bin/pytest $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/pytest tests/test_parity.py tests/test_fast_path.py tests/test_speech.py \
		tests/test_forest.py tests/test_capture.py tests/test_images.py tests/test_samples.py -k "not chat_messages"

.venv-oldest/ready: PINS := $(OLDEST)
.venv/ready .venv-oldest/ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(TORCH)
	$(@D)/bin/python -m pip install --quiet $(TORCH) $(PINS) --editable ".[test]"
	touch $@
