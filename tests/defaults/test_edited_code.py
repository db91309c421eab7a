"""After the user edits a module, the code that the driver has is what is trained and scored."""

import gc
import importlib
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from horovod_spark_ext.common.backend import LocalBackend
from tests.contract.frameworks import Keras, Torch, write_rows
from tests.defaults.scoring import frame, outputs, plain

NETWORK = """
import torch
from {name}_settings import SHIFT

FACTOR = {factor}

class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.zero = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return FACTOR * x ** {power} + SHIFT + self.zero

def prepare(batch):
    return batch | {{"x": batch["x"] + {power}}}
"""
LAYER = """
import keras

class Scale(keras.layers.Layer):
    def call(self, x):
        return {factor} * x
"""


class Project:
    """A module in the user's folder, and one of settings that it imports."""

    def __init__(self, folder):
        self.folder, self.name = folder, f"network_{uuid.uuid4().hex}"

    def write(self, template=NETWORK, *, factor=1, power=1, shift=0):
        files = {
            self.name: template.format(name=self.name, factor=factor, power=power),
            f"{self.name}_settings": f"SHIFT = {shift}",
        }
        for name, text in files.items():
            (self.folder / f"{name}.py").write_text(text)
        # Python would take its compiled file for current after an edit within the same second.
        for compiled in self.folder.glob("__pycache__/*"):
            compiled.unlink()
        importlib.invalidate_caches()

    def load(self):
        for name in (f"{self.name}_settings", self.name):
            found = (
                importlib.reload(sys.modules[name]) if name in sys.modules else importlib.import_module(name)
            )
        return found


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return Project(tmp_path)


@pytest.fixture
def rows(spark, tmp_path):
    return write_rows(tmp_path / "rows", x=[3.0], y=[0.0]), frame(spark, "x double", [3.0] * 2).repartition(2)


def results(network, rows, **params):
    """The output for 3 in training, in `transform` and in `getModel()`."""
    model = plain(network, loss=torch.nn.L1Loss(), **params).fit_on_parquet(train_path=rows[0])
    own = model.getModel()(torch.tensor([3.0])).item()
    return [model.getEpochMetrics()[0]["loss"], *set(outputs(model.transform(rows[1]))), own]


def test_an_edit_runs_everywhere_once_it_is_reloaded_and_nowhere_before(project, rows):
    project.write()
    code = project.load()
    assert results(code.Network(), rows) == [3] * 3
    project.write(power=2)
    assert results(code.Network(), rows, backend=LocalBackend(1)) == [3] * 3
    code = project.load()
    prepared = {"batch_transformation_fn": code.prepare, "apply_transformations": True}
    assert results(code.Network(), rows, **prepared) == [25, 25, 9]


@pytest.mark.release
def test_an_edit_of_a_module_that_the_networks_imports_counts(project, rows):
    project.write()
    assert results(project.load().Network(), rows) == [3] * 3
    project.write(shift=10)
    assert results(project.load().Network(), rows) == [13] * 3


@pytest.mark.parametrize(
    "edit",
    [{"power": 2}, pytest.param({"factor": 5}, marks=pytest.mark.release)],
    ids=["a method", "a constant"],
)
def test_an_edit_before_the_first_use_does_not_reach_the_executors(project, rows, edit):
    project.write()
    network = project.load().Network()
    project.write(**edit)
    model = Torch().model_class()(model=network, feature_columns=["x"], label_columns=["y"])
    assert outputs(model.transform(rows[1])) == [3, 3]


def test_an_edit_between_transform_and_its_job_is_refused(project, rows):
    project.write()
    model = Torch().model_class()(model=project.load().Network(), feature_columns=["x"], label_columns=["y"])
    scored = model.transform(rows[1])
    project.write(power=2)
    with pytest.raises(Exception, match=f"other code for the module '{project.name}'.*call transform again"):
        scored.collect()
    assert outputs(model.transform(rows[1])) == [3, 3]


@pytest.mark.release
def test_a_reloaded_keras_layer_is_the_one_that_scores(project, rows):
    import keras

    for factor in (2, 5):
        project.write(LAYER, factor=factor)
        network = keras.Sequential([keras.Input((1,)), project.load().Scale()])
        model = Keras().model_class()(model=network, feature_columns=["x"], label_columns=["y"])
        assert outputs(model.transform(rows[1])) == [3 * factor] * 2


@pytest.mark.release
def test_executors_that_hold_an_old_import_of_a_function_refuse_to_score(spark, project):
    late = NETWORK.replace("from {name}_settings import SHIFT\n", "").replace(
        "return FACTOR", "from {name}_settings import SHIFT\n        return FACTOR"
    )
    df = spark.range(8, numPartitions=8).selectExpr("3d x")  # So that every Python worker has scored.

    def scores(shift):
        project.write(late, shift=shift)
        network = project.load().Network()
        model = Torch().model_class()(model=network, feature_columns=["x"], label_columns=["y"])
        return set(outputs(model.transform(df)))

    assert scores(0) == {3}
    with pytest.raises(Exception, match=f"other code for the module '{project.name}_settings'"):
        scores(10)


def test_threads_that_launch_at_once_may_each_read_their_modules_source(tmp_path, monkeypatch):
    names = ["first_trial", "second_trial"]
    for name in names:
        (tmp_path / f"{name}.py").write_text("rates = [0.1, [0.2]]\n" * 3000 + f"def job(): return {name!r}")
    monkeypatch.syspath_prepend(tmp_path)
    jobs = [importlib.import_module(name).job for name in names]
    # Python changes threads inside its parser only when a collection runs Python code there.
    gc.callbacks.append(lambda *_: time.sleep(0.001))
    try:
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(lambda job: LocalBackend(1).run(job), jobs))
    finally:
        gc.callbacks.pop()
    assert results == [[name] for name in names]
