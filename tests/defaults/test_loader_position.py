"""A resumed fit goes on from the rows that its loader had consumed, whatever the loader does with them."""

import os
import signal
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import horovod_spark_ext
from data_loaders import AsyncDataLoaderMixin, BatchReader, Transformation, open_dataset
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.datamodule import DataModule
from tests.contract.frameworks import Torch, regression_rows, write_rows
from tests.contract.loaders import PlainLoader

X, Y = regression_rows(50)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows"), [[20], [17, 13]], x=X, y=Y)


class Selecting(PlainLoader):
    """Reads one or two batches for each that it yields, and holds the unused rows back."""

    held = None

    def _iterate(self):
        if self.name != "train":
            yield from super()._iterate()
            return
        for _ in range(self.steps):
            while self.held is None or len(self.held["y"]) < 4:
                batch = {name: each[self.keeps(each)] for name, each in next(self.reader)._asdict().items()}
                parts = [batch] if self.held is None else [self.held, batch]
                self.held = {name: np.concatenate([part[name] for part in parts]) for name in batch}
            batch = {name: each[:4] for name, each in self.held.items()}
            self.held = {name: each[4:] for name, each in self.held.items()}
            yield batch

    def keeps(self, column):
        return slice(3)


class AsyncSelecting(AsyncDataLoaderMixin, Selecting):
    pass


class Stateful(Selecting):
    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


class AsyncStateful(AsyncDataLoaderMixin, Stateful):
    pass


class Noisy(PlainLoader):
    def _process_batch(self, batch):
        noise = np.random.normal(size=batch["x"].shape).astype(np.float32)
        return batch | {"x": batch["x"] + noise} if self.name == "train" else batch


class OwnRows(DataModule):
    def train_data(self):
        while True:
            for rows in np.random.permutation(48).reshape(12, 4):
                yield {"x": X[rows], "y": Y[rows]}

    def val_data(self):
        return []


def every_third_is_dropped(row):
    return row if round(row["x"][0] * 64) % 3 else None


CASES = {
    "rows held back, ahead on a thread": {"data_loader_class": AsyncSelecting},
    "rows held back": {"data_loader_class": Selecting},
    "a state_dict": {"data_loader_class": Stateful},
    "a state_dict, ahead on a thread": {"data_loader_class": AsyncStateful},
    "random draws": {"data_loader_class": Noisy},
    "a transformation that drops rows": {"transformation_fn": every_third_is_dropped},
    "a transformation and finite passes": {
        "transformation_fn": every_third_is_dropped,
        "loader_num_epochs": 1,
    },
    "a module with rows of its own": {"data_module": OwnRows},
}


def assert_resumes_exactly(framework, params, path, store, monkeypatch):
    from horovod_spark_ext.runs.record import Run

    estimator = framework.estimator(epochs=3, train_steps_per_epoch=5, **params)
    expected = estimator.fit_on_parquet(train_path=path)
    write = Run.write_checkpoint

    def write_and_fail(run, data, **options):
        write(run, data, **options)
        raise ConnectionError("preempted")

    monkeypatch.setattr(Run, "write_checkpoint", write_and_fail)
    estimator.setParams(store=store, run_id="run", checkpoint_every_n_steps=3)
    for _ in range(3):
        with pytest.raises(WorkerError, match="preempted"):
            estimator.fit_on_parquet(train_path=path)
    monkeypatch.undo()
    model = estimator.fit_on_parquet(train_path=path)
    np.testing.assert_array_equal(*(framework.weights(each.getModel()) for each in (model, expected)))


@pytest.mark.parametrize("case", CASES)
def test_an_interrupted_fit_ends_with_the_same_bits_under_any_loader(case, path, store, monkeypatch):
    assert_resumes_exactly(Torch(), CASES[case], path, store, monkeypatch)


def test_a_loader_whose_state_would_run_code_finds_its_place_by_reading_again(path, store, monkeypatch):
    class Framed(Selecting):
        def state_dict(self):
            return {"held": self.held, "frame": pd.Series([1])}

        def load_state_dict(self, state):
            self.held = state["held"]

    with pytest.warns(UserWarning, match=r"'Framed'\['frame'\] holds a pandas.*reads its batches again"):
        assert_resumes_exactly(Torch(), {"data_loader_class": Framed}, path, store, monkeypatch)


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.release] * bool(index)) for index, case in enumerate(CASES)],
)
@pytest.mark.parametrize("name", ["lightning", "keras"])
def test_the_other_frameworks_resume_their_loaders_too(name, case, path, store, monkeypatch):
    from tests.contract.frameworks import FRAMEWORKS

    if (name, CASES[case].get("data_module")) == ("lightning", OwnRows):
        monkeypatch.setattr(OwnRows, "train_dataloader", OwnRows.train_data, raising=False)
    framework = next(each for each in FRAMEWORKS if each.name == name)
    with pytest.MonkeyPatch.context() as patch:
        assert_resumes_exactly(framework, CASES[case], path, store, patch)


def test_an_in_memory_loader_resumes_with_the_rows_that_it_had_loaded(path, store, monkeypatch):
    from data_loaders.pytorch_data_loaders import PytorchInmemDataLoader

    assert_resumes_exactly(Torch(), {"data_loader_class": PytorchInmemDataLoader}, path, store, monkeypatch)


def test_a_loader_with_a_state_dict_reads_no_batch_again_also_in_the_runs_next_fit(path, store, tmp_path):
    class Counted(Stateful):
        def keeps(self, column):
            with Path(tmp_path, "reads").open("a") as notes:
                notes.write(".")
            return super().keeps(column)

    estimator = Torch().estimator(train_steps_per_epoch=5, data_loader_class=Counted)
    expected = estimator.fit_on_parquet({"epochs": 2}, train_path=path)
    reads = Path(tmp_path, "reads").read_text()
    for _ in range(2):
        model = estimator.fit_on_parquet({"store": store, "run_id": "run"}, train_path=path)
    assert Path(tmp_path, "reads").read_text() == 2 * reads
    np.testing.assert_array_equal(*(Torch().weights(each.getModel()) for each in (model, expected)))


@pytest.mark.engine
def test_a_killed_worker_leaves_no_trace_where_ranks_read_different_numbers_of_rows(path, tmp_path):
    class Uneven(AsyncSelecting):
        handed = 0

        def keeps(self, column):
            return slice(2 + horovod_spark_ext.rank())

        def _process_batch(self, batch):
            self.handed += 1
            if (horovod_spark_ext.rank(), self.handed) == (1, 8) and (tmp_path / "armed").exists():
                (tmp_path / "armed").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            return batch

    estimator = Torch().estimator(epochs=2, train_steps_per_epoch=5, backend=LocalBackend(2))
    estimator.setParams(data_loader_class=Uneven, checkpoint_every_n_steps=2)
    expected = estimator.fit_on_parquet(train_path=path)
    (tmp_path / "armed").touch()
    model = estimator.fit_on_parquet(train_path=path)
    assert not (tmp_path / "armed").exists()
    np.testing.assert_array_equal(*(Torch().weights(each.getModel()) for each in (model, expected)))


@settings(max_examples=40)
@given(
    batch_size=st.integers(1, 9),
    place=st.sampled_from([(0, 1), (0, 3), (2, 3)]),
    num_epochs=st.sampled_from([None, 1, 2]),
    drops=st.booleans(),
    done=st.integers(0, 20),
)
def test_a_reader_that_loads_a_state_yields_the_rest_of_the_stream(
    path, batch_size, place, num_epochs, drops, done
):
    def reader():
        return BatchReader(
            open_dataset(path),
            batch_size=batch_size,
            rank=place[0],
            world_size=place[1],
            num_epochs=num_epochs,
            transformation=Transformation(every_third_is_dropped) if drops else None,
        )

    with reader() as first, reader() as second:
        list(islice(first, done))
        second.load_state_dict(first.state_dict())
        rest, resumed = ([batch.y.tolist() for batch in islice(each, 20)] for each in (first, second))
    assert resumed == rest
