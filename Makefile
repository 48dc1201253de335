# Each target sets up all that it needs on a fresh Linux machine.
#   ARGS     flags for durabench run:  make run ARGS="/mnt/nvme --workload quick"
#            or for the safety table:  make safety-table ARGS="lightning kill"
#   PYTHON   the interpreter to build the virtual environment from; found or installed if unset

VENV ?= .venv
BIN := $(VENV)/bin
TEST_EXTRAS ?= test,lint,libraries

.PHONY: help run test test-long lint mutation-score safety-table mount-table set-up-run set-up-test set-up-libraries
.NOTPARALLEL:

help:
	@echo "make run [ARGS=...]   set up, then time and crash checkpoint saves on this disk"
	@echo "make test             set up, then run the linters and the tests"
	@echo "make test-long        set up, then run the searches that are too long for CI"
	@echo "make lint             set up, then run the linters alone"
	@echo "make mutation-score   set up, then crash mutants of correct savers (docs/measurements.md)"
	@echo "make safety-table     set up, then crash other checkpoint libraries (docs/libraries.md)"
	@echo "make mount-table      set up, then crash savers on network mounts (docs/network-mounts.md)"

run: set-up-run
	$(BIN)/durabench run $(ARGS)

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

test-long: set-up-test
	$(BIN)/pytest -m long --timeout 1800

lint: set-up-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

mutation-score: set-up-run
	$(BIN)/python -m scripts.mutation.score $(ARGS)

safety-table: set-up-libraries
	$(BIN)/python scripts/safety_table.py $(ARGS)

mount-table: set-up-test
	$(BIN)/python -m scripts.mounts.table $(ARGS)

set-up-run:
	@sh scripts/system-packages.sh run
	@sh scripts/environment.sh "$(VENV)"

set-up-test:
	@sh scripts/system-packages.sh run test
	@sh scripts/environment.sh "$(VENV)" "$(TEST_EXTRAS)"
	@sh scripts/conda-programs.sh "$(VENV)"

set-up-libraries:
	@sh scripts/system-packages.sh run
	@sh scripts/environment.sh "$(VENV)" libraries
