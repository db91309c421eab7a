# A distribution's Python is built with profile-guided optimisation, and starts a worker a fifth sooner.
PYTHON ?= $(shell /usr/bin/python3.11 -c "import ensurepip" 2>/dev/null && echo /usr/bin/python3.11 || echo python3)
BIN := .venv/bin
# `make test-gpu` installs nothing, since a build of torch must suit the machine's driver.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) python3)
# A file's tests share fixtures, so each file stays in one process.
PYTEST := -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 15

# Each worker is a new process, and starts in half the time from compiled files.
unexport PYTHONDONTWRITEBYTECODE

# Each takes an expression of markers, and then the tests. Horovod does not build for the newest TensorFlow,
# so Keras runs on torch there.
on_horovod = KERAS_BACKEND=torch TEST_COLLECTIVE=horovod .venv-horovod/bin/python $(PYTEST) --no-skips -m "$(1)" $(2)
on_classic = TEST_COLLECTIVE=horovod .venv-classic/bin/python $(PYTEST) --no-skips -m "$(1)" $(2)
on_petastorm = TEST_READER=petastorm $(call on_classic,not native_reader and ($(1)),$(2))
# PyPI's pyarrow would load the system's C++ library, which may be too old for conda-forge's torch.
stack_pytest = LD_PRELOAD="$(CURDIR)/.venv-$(1)/lib/libstdc++.so.6" .venv-$(1)/bin/python $(PYTEST)
# Keras needs Python 3.11, so the lowest stack has none.
on_lowest = $(call stack_pytest,lowest) -k "not keras or old_keras" -m "$(1)" $(2)
on_lowest_extras = $(call stack_pytest,lowest-extras) -m "$(1)" $(2)
on_newest = $(call stack_pytest,newest) -m "$(1)" $(2)
# It stops short of tests/conftest.py, which needs packages that a machine with a GPU may lack.
on_device = TEST_DEVICE=$(1) PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(2) -m pytest --confcutdir tests/gpu tests/gpu
on_clusters = $(BIN)/python -m pytest --durations 15 tests/cluster -m "$(1)"
on_clouds = $(BIN)/python -m pytest --durations 15 tests/clouds -m "$(1)"
# The git URL installs what is committed.
on_installs = $(BIN)/python -m pytest --numprocesses 2 --durations 15 tests/install -m "$(1)"
build_horovod = CXX="$(CURDIR)/.ci/quick-c++" $(1)/bin/python -m horovod_spark_ext.install_horovod
# Takes a folder and packages. A rule that calls it has `| micromamba` among its prerequisites.
from_conda_forge = rm -rf $(1) && micromamba create --yes --quiet --no-pyc --prefix "$(CURDIR)/$(1)" \
	--override-channels --channel conda-forge $(2)
# Takes a stack's name, the versions of Python and torch, and extras. PyPI's torch would bring gigabytes of CUDA.
install_stack = $(call from_conda_forge,.venv-$(1),python=$(2) pip "pytorch=$(3)=cpu_generic*") && \
	.venv-$(1)/bin/pip install --no-compile -c constraints-$(1).txt -e ".[lightning,images,s3,plot,$(4)]" \
	flask flask-cors hypothesis lightning "moto[s3]" pytest pytest-timeout pytest-xdist
site_packages = $$($(1)/bin/python -c "import site; print(site.getsitepackages()[0])")

# Of tests/defaults, another stack runs only what is marked for it. Of these, it runs all before a release.
CLASSIC_TESTS := tests/contract tests/engines/test_horovod.py tests/engines/test_elastic.py
HOROVOD_TESTS := $(CLASSIC_TESTS) tests/lightning_api/test_two_workers.py tests/torch_api/test_training.py \
	tests/chaos/test_few.py tests/recovery/test_resume.py::test_several_workers_resume_inside_an_epoch_with_the_same_bits \
	tests/keras_api/test_resuming.py::test_two_workers_that_go_on_inside_an_epoch_end_as_undisturbed_ones
PETASTORM_TESTS := tests/engines/test_petastorm.py \
	$(patsubst %,tests/contract/test_%.py,promises runs parameters data spark_ml)
SHORT_PART := (engine or spark_version or reader) and not release
LOWEST_EXTRAS := keras-cpu,keras-torch,delta,iceberg,gcs
NEWEST_EXTRAS := keras-cpu,delta,iceberg,azure,gcs
STACK_TESTS := tests/contract tests/defaults/test_parquet_sources.py
# These depend on the versions of Python, fsspec and tenacity in ways that the contract does not reach.
FLOOR_TESTS := tests/test_stacks.py tests/reading/test_retries.py tests/stores/test_stores.py
RELEASE_PARTS := $(addprefix test-release-,suite horovod classic petastorm lowest newest cluster clouds install gpu-on-cpu) chaos

.PHONY: demo docs test test-horovod test-classic test-stacks test-cluster test-clouds test-install test-gpu test-release $(RELEASE_PARTS) lint bench bench-peers bench-gpu bench-embeddings java micromamba

demo: java .venv/demo-installed
	$(BIN)/python examples/digits.py

# The reference imports the estimators, to read their parameters.
docs: .venv/all-installed
	$(BIN)/mkdocs build

test: java .venv/all-installed
	$(BIN)/python $(PYTEST) -m "not release"

test-horovod: java .venv-horovod/installed
	$(call on_horovod,engine and not release,$(HOROVOD_TESTS) tests/defaults)

test-classic: java .venv-classic/installed
	$(call on_classic,(engine or spark_version) and not release,$(CLASSIC_TESTS) tests/defaults)
	$(call on_petastorm,reader and not release,$(PETASTORM_TESTS) tests/defaults)

test-stacks: java .venv-lowest/installed .venv-newest/installed
	$(call on_lowest,$(SHORT_PART),$(STACK_TESTS))
	$(call on_lowest,not release,$(FLOOR_TESTS))
	$(call on_newest,$(SHORT_PART),$(STACK_TESTS))

test-cluster: java .venv/all-installed
	$(call on_clusters,quick)

test-clouds: java .venv/all-installed .venv-minio/installed
	$(call on_clouds,quick)

test-install: java .venv/all-installed
	$(call on_installs,quick)

test-gpu:
	$(call on_device,cuda,$(GPU_PYTHON))

# All that CI leaves out, but for test-gpu.
test-release: $(RELEASE_PARTS)

test-release-suite: java .venv/all-installed
	$(BIN)/python $(PYTEST) -m release

test-release-horovod: java .venv-horovod/installed
	$(call on_horovod,release or not engine,$(HOROVOD_TESTS))
	$(call on_horovod,release and engine,tests/defaults)

test-release-classic: java .venv-classic/installed
	$(call on_classic,release or not (engine or spark_version),$(CLASSIC_TESTS))
	$(call on_classic,release and (engine or spark_version),tests/defaults)

test-release-petastorm: java .venv-classic/installed
	$(call on_petastorm,release or not reader,$(PETASTORM_TESTS))
	$(call on_petastorm,release and reader,tests/defaults)

test-release-lowest: java .venv-lowest/installed .venv-lowest-extras/installed
	$(call on_lowest,not ($(SHORT_PART)),$(STACK_TESTS))
	$(call on_lowest_extras,,$(STACK_TESTS))
	KERAS_BACKEND=torch $(call on_lowest_extras,,-k keras tests/contract)

test-release-newest: java .venv-newest/installed
	$(call on_newest,not ($(SHORT_PART)),$(STACK_TESTS))

test-release-cluster: java .venv/all-installed
	$(call on_clusters,not quick)

test-release-clouds: java .venv/all-installed .venv-minio/installed .venv-azurite/installed
	$(call on_clouds,not quick)

test-release-install: java .venv/all-installed
	$(call on_installs,not quick)

test-release-gpu-on-cpu: .venv/all-installed
	$(call on_device,cpu,$(BIN)/python)

# With SEEDS=n, the faults of n fits are drawn at random. Without it, each named fault is played once.
FIRST_SEED ?= 0
chaos: java .venv/all-installed
	$(BIN)/python -m $(if $(SEEDS),tests.chaos.seeded $(SEEDS) --first $(FIRST_SEED),tests.chaos)

lint: .venv/all-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# A suite goes on where it stopped. PART chooses some of its trials, as in PART='fit/wide/*'.
PART ?= *
RUNS ?= 3
run_suite = .venv-bench/bin/python -m benchmarks $(1) '$(PART)' --repeats $(RUNS); status=$$?; \
	$(2)/python -m benchmarks.report $(1) $(3) && exit $$status

# The staged rows are made anew, since they are what this version writes.
bench: java .venv-bench/installed
	rm -rf build/benchmarks/data/wide-split
	$(call run_suite,floors,.venv-bench/bin)

bench-peers: java .venv/all-installed .venv-bench/installed .venv-peers/installed
	$(call run_suite,peers,$(BIN),--chart build/benchmarks/peers.png)

bench-embeddings: .venv/all-installed .venv-torchrec/installed
	$(BIN)/python -m benchmarks.embeddings

bench-gpu:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) -m benchmarks.gpu

java:
	@"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version >/dev/null 2>&1 || { \
		echo "Spark needs Java 17 or newer, and none was found. Install it (on Debian or Ubuntu:" >&2; \
		echo "apt-get install openjdk-17-jre-headless), or set JAVA_HOME to where it is." >&2; \
		exit 1; }

micromamba:
	@command -v micromamba >/dev/null || { \
		echo "These tests take programs from conda-forge with micromamba, which is not on PATH. Install it." >&2; \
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
	$(BIN)/pip install -c constraints.txt -e ".[lightning,keras-cpu,huggingface,images,s3,azure,gcs,delta,iceberg,onnx,plot,examples,examples-recommender,docs,dev,dev-integrations]" "pyspark[connect]"
	touch $@ .venv/demo-installed

# Like the peers, ours has only what its trials need. Lightning imports whatever it finds of .venv's other packages.
.venv-bench/installed: setup.py constraints.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -c constraints.txt -e ".[lightning,keras-cpu,images]"
	touch $@

# Only Horovod is installed here. Everything else is .venv's.
.venv-horovod/installed: horovod_spark_ext/install_horovod.py .venv/all-installed
	$(PYTHON) -m venv .venv-horovod
	.venv-horovod/bin/pip uninstall --yes setuptools
	echo "import site; site.addsitedir('$(call site_packages,.venv)')" > "$(call site_packages,.venv-horovod)/base.pth"
	$(call build_horovod,.venv-horovod)
	touch $@

# Only TorchRec is installed here, beside .venv's torch.
.venv-torchrec/installed: benchmarks/requirements-torchrec.txt .venv/all-installed
	$(PYTHON) -m venv .venv-torchrec
	echo "import site; site.addsitedir('$(call site_packages,.venv)')" > "$(call site_packages,.venv-torchrec)/base.pth"
	.venv-torchrec/bin/pip install --no-deps -r $<
	touch $@

.venv-classic/packages: setup.py constraints-classic.txt requirements-petastorm.txt
	$(PYTHON) -m venv .venv-classic
	.venv-classic/bin/pip install -c constraints-classic.txt -e ".[lightning,keras-cpu,images,s3,dev]"
	.venv-classic/bin/pip install --no-deps -r requirements-petastorm.txt
	touch $@

.venv-classic/installed: horovod_spark_ext/install_horovod.py .venv-classic/packages
	$(call build_horovod,.venv-classic)
	touch $@

.venv-lowest/installed: setup.py constraints-lowest.txt | micromamba
	$(call install_stack,lowest,3.10,2.4.0,azure)
	touch $@

.venv-lowest-extras/installed: setup.py constraints-lowest-extras.txt | micromamba
	$(call install_stack,lowest-extras,3.11,2.5.1,$(LOWEST_EXTRAS))
	touch $@

.venv-newest/installed: setup.py constraints-newest.txt | micromamba
	$(call install_stack,newest,3.14,2.10.0,$(NEWEST_EXTRAS))
	touch $@

.venv-minio/installed: | micromamba
	$(call from_conda_forge,.venv-minio,minio-server=2025.01.20.14.49.07 minio-client=2025.08.13.08.35.41)
	touch $@

.venv-azurite/installed:
	npm install --prefix .venv-azurite --no-audit --no-fund --ignore-scripts azurite@3.35.0
	touch $@

# Horovod is fully optimised here, as a user's would be.
.venv-peers/installed: benchmarks/requirements-peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -r $<
	.venv-peers/bin/pip install --no-deps pytorch-lightning==1.5.9
	.venv-peers/bin/python -m horovod_spark_ext.install_horovod
	touch $@
