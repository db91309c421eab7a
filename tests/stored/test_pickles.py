"""Pickles name module paths, so those are part of the stored formats. `make_pickles.py` wrote the files."""

import os
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
from pyspark.ml import PipelineModel

from horovod_spark_ext.lightning import LightningEstimator, LightningModel
from horovod_spark_ext.torch import TorchEstimator
from tests.contract.frameworks import Torch, numpy_sgd
from tests.launch.jobs import InDriver
from tests.stored.make import FILES
from tests.stored.make_pickles import A, B, Y, frames

X = np.c_[A, B]
IN_ORDER = np.arange(24).reshape(6, 4).tolist()
WEIGHTS = numpy_sgd(IN_ORDER, X, Y)

each_release = pytest.mark.parametrize("folder", sorted(FILES.glob("pickles-*")), ids=lambda path: path.name)


def assert_scores(model, frame):
    scores = [row.y__output for row in model.transform(frame).collect()]
    np.testing.assert_allclose(scores, X @ WEIGHTS[:-1] + WEIGHTS[-1], atol=1e-5)


def fitted_weights(estimator, frame):
    return Torch().weights(estimator.setBackend(InDriver()).fit(frame).getModel())


@each_release
def test_a_saved_to_lightning_module_fits_and_scores(spark, folder):
    _, arrays = frames(spark)
    estimator = LightningEstimator.load(str(folder / "lightning_module" / "estimator"))
    np.testing.assert_allclose(fitted_weights(estimator, arrays), WEIGHTS, atol=1e-6)
    assert_scores(LightningModel.load(str(folder / "lightning_module" / "model")), arrays)


@each_release
def test_a_saved_function_that_calls_rank_runs(spark, folder):
    _, arrays = frames(spark)
    weights = fitted_weights(TorchEstimator.load(str(folder / "calls_rank")), arrays)
    np.testing.assert_allclose(weights, numpy_sgd(IN_ORDER, 2 * X, Y), atol=1e-6)


@each_release
def test_a_saved_pipeline_scores(spark, folder):
    plain, _ = frames(spark)
    assert_scores(PipelineModel.load(str(folder / "pipeline")), plain)


@each_release
def test_a_backend_that_a_users_object_held_still_runs(spark, folder):
    import torch

    local, on_spark = torch.load(folder / "backends.pt", weights_only=False)
    assert local.run(lambda: os.environ["MARK"]) == ["a", "a"]
    assert on_spark.run(lambda: os.environ["MARK"]) == ["b", "b"]


PLAIN_TORCH = """
import os, sys, torch
os.chdir(sys.argv[1])
for name, key in (("torch", "model"), ("lightning", "state_dict")):
    print(*torch.cat([each.ravel() for each in torch.load(f"{name}.ckpt")[key].values()]).tolist())
assert "horovod_spark_ext" not in sys.modules

rank, compression, backend, options, transformation = torch.load("public_objects.pt", weights_only=False)
import data_loaders, horovod_spark_ext
assert rank is horovod_spark_ext.rank and compression is horovod_spark_ext.Compression.fp16
assert backend(3).num_processes() == 3
assert options == data_loaders.ColumnOptions() and transformation is data_loaders.Transformation
"""


@each_release
def test_plain_torch_reads_checkpoints_in_a_program_that_has_not_imported_us(folder):
    lines = subprocess.check_output([sys.executable, "-c", PLAIN_TORCH, folder], text=True).splitlines()
    np.testing.assert_allclose(np.loadtxt(lines), [WEIGHTS, WEIGHTS], atol=1e-6)


def test_every_path_that_a_release_could_have_pickled_gives_the_same_object():
    """Each line has an object's module and name in some release, then the public name of that object."""
    for line in (FILES.parent / "released_paths.txt").read_text(encoding="utf-8").splitlines():
        stored, public = line.split()
        assert pkgutil.resolve_name(stored) is pkgutil.resolve_name(public), line


@pytest.mark.parametrize(
    "name",
    [
        "keras.archive:Archive.load",
        "keras.archive:_from_config",
        "launch.pickling:set_class_state",
        "lightning.legacy:PlainModule",
        "torch_shared.bundle:load_script",
        "torch_shared.bundle:script_parameter",
        "torch_shared.inputs:Inputs",
        "torch_shared.objective:Objective",
        "torch_shared.objective:Targets",
        "torch_shared.references",
    ],
)
def test_the_internal_names_in_a_releases_saved_objects_import(name):
    pkgutil.resolve_name(f"horovod_spark_ext.{name}")
