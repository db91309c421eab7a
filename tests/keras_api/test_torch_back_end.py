"""Keras on torch, where TensorFlow is not installed."""

import json
import os
import subprocess
import sys

import pytest

from tests.keras_api import precision

pytestmark = pytest.mark.release


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch_back_end")
    (folder / "blocked").mkdir()
    (folder / "blocked" / "sitecustomize.py").write_text("import sys\nsys.modules['tensorflow'] = None\n")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder / "blocked"), os.environ["PYTHONPATH"]])}
    command = [sys.executable, "-m", "tests.keras_api.torch_back_end", str(folder)]
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=230)
    assert ended.returncode == 0, ended.stderr
    return json.loads((folder / "report.json").read_text())


def test_two_workers_reach_the_weights_of_one_process(report):
    assert report["from one process"] < 1e-5
    assert report["from the start"] > 0.1
    assert report["rate"] == pytest.approx(0.05)


def test_validation_with_a_filler_batch_equals_one_process(report):
    assert report["validation"] == pytest.approx(report["validation alone"], abs=1e-5)


def test_transform_tasks_use_the_drivers_back_end(report):
    assert report["scores"] == pytest.approx(report["scores alone"], abs=1e-5)


def test_a_resumed_run_draws_the_same_dropout_and_leaves_the_drivers_generator_alone(report):
    assert report["resumed from whole"] < 1e-6
    assert report["generator kept"]


def test_a_fit_at_a_given_rate_stops_early_and_returns_its_best_epoch(report):
    assert report["best epoch, and epochs"] == [0, 3]
    assert report["from the best epoch"] < 1e-5


def test_a_fit_interrupted_at_every_step_equals_the_undisturbed_one_bit_for_bit(report):
    whole, resumed = report["whole and resumed"]
    assert resumed == whole


@pytest.mark.parametrize("dtype", precision.DTYPES)
def test_mixed_precision_computes_in_16_bits_and_returns_a_float32_model(report, dtype):
    precision.check(report["precision"][dtype], dtype)


def test_a_resumed_float16_fit_keeps_its_loss_scale(report):
    precision.check_resume(report["resumed in float16"])


def test_the_package_is_lazy_and_its_estimator_imports_no_torch_on_tensorflow():
    program = (
        "import sys, horovod_spark_ext.keras as package\n"
        "assert 'keras' not in sys.modules\n"
        "package.KerasEstimator, package.KerasModel, package.BestModelCheckpoint\n"
        "from horovod_spark_ext.keras.estimator import KerasEstimator, KerasModel\n"
        "assert 'torch' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
