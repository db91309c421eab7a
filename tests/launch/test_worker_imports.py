"""What a fit's worker imports, since each import costs start-up time on every fit."""

import sys

import pytest

from horovod_spark_ext.common.backend import LocalBackend
from tests.contract.frameworks import FRAMEWORKS


class NotesImports(LocalBackend):
    """Notes the modules that its worker has once it has trained."""

    def run(self, fn, args=(), kwargs=None, env=None):
        def noting(*args):
            return fn(*args), set(sys.modules)

        [(result, self.modules)] = super().run(noting, args, kwargs, env)
        return [result]


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.name)
@pytest.mark.release_except("torch")
def test_a_fits_worker_imports_neither_pyspark_nor_pandas(framework, regression, store):
    backend = NotesImports(keep_warm=0)
    framework.estimator(backend=backend, store=store).fit_on_parquet(**regression.paths)
    assert "horovod_spark_ext.training.feed" in backend.modules
    assert "pyspark" not in backend.modules
    assert "pandas" not in backend.modules or framework.name == "keras"  # Keras itself imports it.
