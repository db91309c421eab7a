PYTHON ?= python3
BIN := .venv/bin
# A file's tests share fixtures, so each file stays in one process.
PYTEST := -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 15

# Each worker is a new process, and starts in half the time from compiled files.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench java

demo: java .venv/demo-installed
	$(BIN)/python examples/digits.py

test: java .venv/all-installed
	$(BIN)/python $(PYTEST)

lint: .venv/all-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: java .venv/all-installed
	$(BIN)/python -m benchmarks.fit
	$(BIN)/python -m benchmarks.staging
	$(BIN)/python -m benchmarks.reading

java:
	@"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version >/dev/null 2>&1 || { \
		echo "Spark needs Java 17 or newer, and none was found. Install it (on Debian or Ubuntu:" >&2; \
		echo "apt-get install openjdk-17-jre-headless), or set JAVA_HOME to where it is." >&2; \
		exit 1; }

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "The versions in constraints.txt need Python 3.11 or newer. Run: make PYTHON=python3.11 ..." >&2; \
		exit 1; }
	$(PYTHON) -m venv .venv

.venv/demo-installed: setup.py constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e ".[lightning,examples]"
	touch $@

.venv/all-installed: setup.py constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e ".[lightning,keras,images,s3,examples,dev]" "pyspark[connect]"
	touch $@ .venv/demo-installed
