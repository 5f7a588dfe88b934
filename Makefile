PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo quick test

demo: .venv/.to-run
	$(BIN)/python train_ssl.py

# After an edit: checks the losses, the views, the networks and each script, in under a minute.
quick: .venv/.to-test
	$(BIN)/pytest -q -x test_specl.py tests/paper/test_losses.py tests/paper/test_views.py \
		tests/paper/test_networks.py tests/scripts/test_learning.py

# mypy runs beside the tests, and a failure of either fails the target.
test: .venv/.to-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy & $(BIN)/pytest -q -n 2 --dist worksteal; tests=$$?; wait $$! && exit $$tests

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "error: specl needs Python 3.11 or later: try make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.to-run: | $(BIN)/pip
	$(BIN)/pip install "torch>=2.10.0.dev0" "torchvision>=0.25.0.dev0" numpy "pillow>=10.1" filelock
	touch $@

.venv/.to-test: .venv/.to-run Makefile
	$(BIN)/pip install scipy matplotlib pandas ruff mypy pytest pytest-xdist hatchling
	touch $@
