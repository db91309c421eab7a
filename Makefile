# A distribution's Python is built with profile-guided optimisation, and starts a worker a fifth sooner.
PYTHON ?= $(shell /usr/bin/python3.11 -c "import ensurepip" 2>/dev/null && echo /usr/bin/python3.11 || echo python3)
BIN := .venv/bin
# A file's tests share fixtures, so each file stays in one process.
PYTEST := -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 15

# Each worker is a new process, and starts in half the time from compiled files.
unexport PYTHONDONTWRITEBYTECODE

on_horovod = TEST_COLLECTIVE=horovod $(1)/bin/python $(PYTEST) --no-skips tests/contract tests/engines/test_horovod.py
build_horovod = CXX="$(CURDIR)/.ci/quick-c++" $(1)/bin/python -m horovod_spark_ext.install_horovod
site_packages = $$($(1)/bin/python -c "import site; print(site.getsitepackages()[0])")

.PHONY: demo test test-install test-horovod test-classic test-cluster chaos lint bench java

demo: java .venv/demo-installed
	$(BIN)/python examples/digits.py

test: java .venv/all-installed
	$(BIN)/python $(PYTEST)

# Horovod does not build for this TensorFlow, so Keras runs on torch here.
test-horovod: java .venv-horovod/installed
	KERAS_BACKEND=torch $(call on_horovod,.venv-horovod) \
		tests/lightning_api/test_two_workers.py tests/torch_api/test_training.py tests/chaos/test_few.py \
		tests/recovery/test_resume.py::test_several_workers_resume_inside_an_epoch_with_the_same_bits \
		tests/keras_api/test_resuming.py::test_two_workers_that_go_on_inside_an_epoch_end_as_undisturbed_ones

test-classic: java .venv-classic/installed
	$(call on_horovod,.venv-classic) tests/engines/test_petastorm.py
	TEST_READER=petastorm TEST_COLLECTIVE=horovod .venv-classic/bin/python $(PYTEST) --no-skips \
		-m "not native_reader" tests/contract/test_promises.py tests/contract/test_runs.py \
		tests/contract/test_parameters.py tests/contract/test_data.py tests/contract/test_spark_ml.py

# CI runs a part of these: make test-cluster ONLY=quick
test-cluster: java .venv/all-installed
	$(BIN)/python -m pytest --durations 15 tests/cluster -m "$(ONLY)"

# CI runs a part of these too. The git URL installs what is committed.
test-install: java .venv/all-installed
	$(BIN)/python -m pytest --numprocesses 2 --durations 15 tests/install -m "$(ONLY)"

chaos: java .venv/all-installed
	$(BIN)/python -m tests.chaos

lint: .venv/all-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The data is made anew, since some of it is what this version stages.
bench: java .venv/all-installed .venv-peers/installed
	$(BIN)/pip install --quiet -c constraints.txt -e ".[bench]"
	rm -rf build/benchmarks
	$(BIN)/python -m benchmarks.staging
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks; status=$$?; $(BIN)/python -m benchmarks.report && exit $$status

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
	$(BIN)/pip install -c constraints.txt -e ".[lightning,keras,images,s3,plot,examples,dev,dev-integrations]" "pyspark[connect]"
	touch $@ .venv/demo-installed

# Only Horovod is installed here. Everything else is .venv's.
.venv-horovod/installed: horovod_spark_ext/install_horovod.py .venv/all-installed
	$(PYTHON) -m venv .venv-horovod
	.venv-horovod/bin/pip uninstall --yes setuptools
	echo "import site; site.addsitedir('$(call site_packages,.venv)')" > "$(call site_packages,.venv-horovod)/base.pth"
	$(call build_horovod,.venv-horovod)
	touch $@

.venv-classic/packages: setup.py constraints-classic.txt requirements-petastorm.txt
	$(PYTHON) -m venv .venv-classic
	.venv-classic/bin/pip install -c constraints-classic.txt -e ".[lightning,keras,images,s3,dev]"
	.venv-classic/bin/pip install --no-deps -r requirements-petastorm.txt
	touch $@

.venv-classic/installed: horovod_spark_ext/install_horovod.py .venv-classic/packages
	$(call build_horovod,.venv-classic)
	touch $@

# Horovod is fully optimised here, as a user's would be.
.venv-peers/installed: benchmarks/requirements-peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -r $<
	.venv-peers/bin/pip install --no-deps pytorch-lightning==1.5.9
	.venv-peers/bin/python -m horovod_spark_ext.install_horovod
	touch $@
