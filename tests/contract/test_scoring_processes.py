"""What a Python process holds once it has been warmed for scoring, or has scored."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyspark import cloudpickle

from tests.contract.frameworks import Keras

pytestmark = pytest.mark.release

SCORES = """
import gc, pickle, sys
scoring, rows = pickle.load(sys.stdin.buffer)
scoring([rows])
print(gc.isenabled(), len(gc.get_objects()) / gc.get_freeze_count())
"""

WARMED = """
import importlib, os, sys
for name in sys.argv[1:]:
    importlib.import_module(name)
print("tensorflow" in sys.modules, "keras" in sys.modules)
os.environ["KERAS_BACKEND"] = "torch"
import keras, tensorflow.keras
print(keras.config.backend(), keras.optimizers.SGD.__name__)
"""


def printed_by(program, *arguments, given=b""):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.check_output(command, input=given, env=env).decode().split()


def test_collections_after_a_task_skip_the_frameworks_objects(framework, spark):
    model = framework.model_class()(
        model=framework.dense(3, 1)[0], feature_columns=["x"], label_columns=["y"]
    )
    scoring, _ = model._scoring(spark.createDataFrame([], "x array<float>"), model._packed_scorer())
    is_enabled, share = printed_by(SCORES, given=cloudpickle.dumps((scoring, pa.array(list(np.eye(3))))))
    assert is_enabled == "True"
    assert float(share) < 0.1


@pytest.mark.skipif(importlib.util.find_spec("triton") is not None, reason="TensorFlow is then left alone")
def test_warming_for_keras_imports_tensorflow_and_leaves_the_back_end_open():
    if pytest.importorskip("keras").config.backend() != "tensorflow":
        pytest.skip("Keras has another back end")
    assert printed_by(WARMED, *Keras().estimator()._scoring_modules()) == ["True", "False", "torch", "SGD"]
