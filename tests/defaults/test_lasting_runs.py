"""Checkpoints that the user asked for outlive the process and a failure, and other files are left alone."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import TrainValidationSplit
from pytorch_lightning.callbacks import ModelCheckpoint

import horovod_spark_ext
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from tests.contract.frameworks import Lightning, Torch
from tests.contract.loaders import PlainLoader
from tests.defaults.workers import LaggingStore
from tests.recovery.loaders import preempted_after

TORCH = Torch()


def said_folder(output):
    return Path(re.findall(r"is kept at file://(\S+)$", output, re.MULTILINE)[-1])


@pytest.mark.release
def test_a_named_run_with_no_store_outlives_its_process_and_says_where(regression, tmp_path, monkeypatch):
    code = (
        "import sys; from tests.contract.frameworks import Torch\n"
        "for name in (None, 'run'):\n"
        "    Torch().estimator(run_id=name, verbose=1 if name else 2).fit_on_parquet(train_path=sys.argv[1])"
    )
    monkeypatch.chdir(tmp_path)
    (scratch := tmp_path / "scratch").mkdir()
    command, env = [sys.executable, "-c", code, regression.paths["train_path"]], {"TMPDIR": str(scratch)}
    output = subprocess.check_output(command, env=os.environ | env, stderr=subprocess.STDOUT, text=True)
    assert re.search(f"is kept at file://{scratch}.* until this process ends", output)
    assert not list(scratch.glob("horovod-spark-ext-*"))
    folder = said_folder(output)
    assert (folder / "checkpoint").is_file()
    assert folder.parent.parent.stat().st_mode & 0o777 == 0o700

    model = TORCH.estimator(run_id="run").fit_on_parquet(train_path=regression.paths["train_path"])
    expected = TORCH.estimator(epochs=2).fit_on_parquet(train_path=regression.paths["train_path"])
    np.testing.assert_array_equal(*(TORCH.weights(each.getModel()) for each in (model, expected)))
    # Another project may have a run of the same name.
    monkeypatch.chdir(scratch)
    assert TORCH.estimator(run_id="run").fit_on_parquet(**regression.paths).getEpochMetrics()[0]["epoch"] == 0


def test_a_run_that_began_with_no_name_and_no_store_goes_on_under_its_id(regression):
    first = TORCH.estimator().fit_on_parquet(**regression.paths)
    second = TORCH.estimator(run_id=first.getRunId()).fit_on_parquet(**regression.paths)
    assert second.getEpochMetrics()[0]["epoch"] == 1


@pytest.mark.release
def test_a_tuner_with_a_run_id_and_no_store_keeps_only_its_final_fit(spark, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    estimator = TORCH.estimator(run_id="run")
    tuner = TrainValidationSplit(
        estimator=estimator,
        estimatorParamMaps=[{estimator.epochs: 1}, {estimator.epochs: 2}],
        evaluator=RegressionEvaluator(predictionCol="y__output", labelCol="y"),
        seed=0,
    )
    best = tuner.fit(spark.range(0, 32, 1, 1).selectExpr("array(id / 32, 0D, 1D) x", "id / 32 y")).bestModel
    assert [path.name for path in tmp_path.glob("*/*/runs/*")] == [best.getRunId()]


def test_the_files_of_a_model_checkpoint_that_keeps_several_last(regression, capsys):
    estimator = Lightning().estimator(epochs=2, verbose=1, callbacks=[ModelCheckpoint(save_top_k=-1)])
    estimator.fit_on_parquet(**regression.paths)
    folder = said_folder("\n".join(capsys.readouterr()))
    assert folder.is_relative_to(os.environ["XDG_STATE_HOME"])
    assert len(list((folder / "checkpoints").iterdir())) == 2


def test_a_failed_fit_uploads_its_queued_checkpoints_before_it_raises(regression, tmp_path):
    class FailsOnRankOne(PlainLoader):
        def _iterate(self):
            for number, batch in enumerate(super()._iterate()):
                if (horovod_spark_ext.rank(), number) == (1, 4):
                    raise ZeroDivisionError
                yield batch

    estimator = TORCH.estimator(batch_size=2, backend=LocalBackend(2), data_loader_class=FailsOnRankOne)
    estimator.setParams(store=LaggingStore(f"lagging://{tmp_path}"), run_id="run", checkpoint_every_n_steps=1)
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        estimator.fit_on_parquet(train_path=f"file://{regression.paths['train_path']}")
    newest = max((tmp_path / "runs" / "run" / "recovery").iterdir())
    assert torch.load(newest)["horovod_spark_ext"]["step"] == 4


def test_pruning_a_runs_checkpoints_leases_and_messages_leaves_the_users_files(regression, store):
    estimator = TORCH.estimator(epochs=3, store=store, run_id="run", keep_checkpoints=1)
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit_on_parquet({"data_loader_class": preempted_after(7)}, **regression.paths)
    folder = Path(store.get_localized_path(store.get_run_path("run")))
    names = ["lease.txt", ".notes.tmp", "recovery/0001-best", "workers_notes/mail-0123456789ab/to-do"]
    planted = [folder / name for name in [*names, "workers_1_0123abcd/mail-from-ann"]]
    for path in planted:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    estimator.fit_on_parquet(**regression.paths)
    assert [path.read_text() for path in planted] == ["mine"] * len(planted)
    assert len(list((folder / "recovery").iterdir())) == 2


def test_a_finished_run_with_a_damaged_last_checkpoint_loses_no_epoch(regression, store):
    def damage(path):
        path.write_bytes(path.read_bytes()[:-40])

    estimator = TORCH.estimator(epochs=2, store=store, run_id="run")
    estimator.fit_on_parquet(**regression.paths)
    folder = Path(store.get_localized_path(store.get_run_path("run")))
    damage(max((folder / "recovery").iterdir()))
    model = estimator.fit_on_parquet(**regression.paths)
    expected = TORCH.estimator(epochs=4).fit_on_parquet(**regression.paths)
    np.testing.assert_array_equal(*(TORCH.weights(each.getModel()) for each in (model, expected)))
    damage(max((folder / "recovery").iterdir()))
    damage(folder / "checkpoint")
    with pytest.raises(ValueError, match="is damaged, and so is its copy"):
        estimator.fit_on_parquet(**regression.paths)


@pytest.mark.release
def test_the_temporary_store_goes_at_exit_but_for_the_users_files(regression, tmp_path):
    code = (
        "import sys, pathlib; from tests.contract.frameworks import Torch\n"
        "Torch().estimator().fit_on_parquet(train_path=sys.argv[1])\n"
        "[run] = pathlib.Path(sys.argv[2]).glob('horovod-spark-ext-*/runs/*')\n"
        "(run / 'notes.txt').write_text('mine')"
    )
    command = [sys.executable, "-c", code, regression.paths["train_path"], tmp_path]
    subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path)}, check=True)
    left = [path for path in tmp_path.glob("horovod-spark-ext-*/**/*") if path.is_file()]
    assert [(path.name, path.read_text()) for path in left] == [("notes.txt", "mine")]
