"""``group_by_length`` changes which rows share a batch, and nothing else."""

import numpy as np
import pytest

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.store import Store
from tests.contract import loaders
from tests.contract.frameworks import Torch, numpy_sgd, write_rows

pytestmark = pytest.mark.native_reader

LENGTHS = np.random.default_rng(0).permutation(48) + 1
X = np.c_[LENGTHS, np.ones(48), np.zeros(48)] / 64
Y = np.arange(48) / 64
GROUPED = {"group_by_length": ["x"], "apply_transformations": True}


def summaries(batch):
    lengths = np.array([len(row) for row in batch["x"]])
    return {**batch, "x": np.float32(np.c_[lengths, lengths > 0, lengths < 0] / 64)}


def recording(log):
    def record(batch):
        with log.open("a") as file:
            print(*(len(row) for row in batch["x"]), file=file)
        return summaries(batch)

    return record


def recorded(log):
    batches = [list(map(int, line.split())) for line in log.read_text().splitlines()]
    log.unlink()
    return batches


@pytest.fixture
def path(tmp_path):
    return write_rows(tmp_path / "rows", x=[[1.0] * length for length in LENGTHS], y=Y)


@pytest.mark.release_except("torch")
def test_a_fit_trains_on_groups_and_transform_returns_each_row_its_own_score(
    framework, spark, path, tmp_path
):
    log = tmp_path / "log"
    options = {"batch_transformation_fn": recording(log), "reader_pool_type": "dummy"}
    model = framework.estimator(**GROUPED, **options).fit_on_parquet(train_path=path)
    steps = [each for each in recorded(log) if len(each) == 4][:12]
    assert sorted(map(sorted, steps)) == np.arange(1, 49).reshape(12, 4).tolist()
    weights = framework.weights(model.getModel())
    rows = np.argsort(LENGTHS)[np.array(steps) - 1].tolist()
    np.testing.assert_allclose(weights, numpy_sgd(rows, X, Y), atol=1e-6)

    cells = [[1.0] * length for length in LENGTHS.tolist()]
    df = spark.createDataFrame([(each,) for each in (None, *cells)], "x array<double>").coalesce(1)
    scores = [row.y__output for row in model.setOnNull("drop").setBatchSize(16).transform(df).collect()]
    assert scores[0] is None
    np.testing.assert_allclose(scores[1:], np.c_[X, np.ones(48)] @ weights, atol=1e-6)
    assert list(range(16, 0, -1)) in recorded(log)


@pytest.mark.release
def test_a_pass_that_ends_on_more_workers_still_has_each_row_once(path, tmp_path):
    loader, take = loaders.recording(tmp_path)
    labels = {"batch_transformation_fn": lambda batch: {**batch, "x": np.tile(batch["y"][:, None], 3)}}
    options = {
        **GROUPED,
        **labels,
        "run_id": "run",
        "store": Store.create(str(tmp_path / "store")),
        "data_loader_class": loader,
    }
    seen = []
    for workers, steps in ((1, 3), (3, 3)):
        estimator = Torch().estimator(**options, backend=LocalBackend(workers), train_steps_per_epoch=steps)
        estimator.fit_on_parquet(train_path=path)
        seen += [row for rank in range(workers) for batch in take("train", rank)[:steps] for row in batch]
    assert sorted(seen) == list(range(48))


@pytest.mark.release_except("torch")
def test_a_column_without_a_length_is_refused_before_a_launch(framework, regression):
    with pytest.raises(ValueError, match="Only text, bytes and arrays have a length"):
        framework.estimator(group_by_length=["y"]).fit_on_parquet(**regression.paths)
