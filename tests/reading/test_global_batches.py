"""`GlobalBatchReader`: a step has the same rows for any number of ranks, and a rank reads little else."""

import gc
import time
import tracemalloc
import weakref
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

from data_loaders import BatchReader, GlobalBatchReader, Transformation, open_dataset
from data_loaders.numpy_data_loaders import InMemoryLoader, NumpyDataLoader, NumpyInfiniteAsyncDataLoader
from data_loaders.reading import pipeline
from data_loaders.reading.global_plan import GlobalPlan, Share
from horovod_spark_ext.torch.datamodule import PetastormDataModule
from horovod_spark_ext.training.feed import ReaderOptions
from tests.reading.parquet import flat, id_batches, ranks, write, write_ids

STREAMED = {"shuffle_buffer_size": 40, "window_bytes": 640}
WAYS = {
    "held": {},
    "streamed": STREAMED,
    "unshuffled": {"window_bytes": 640, "shuffle": False},
    "unshuffled and held": {"shuffle": False},
}
DROPS = Transformation(row_fn=lambda row: row if row["id"] % 3 else None)
MIB = 1 << 20


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return open_dataset(write_ids(tmp_path_factory.mktemp("ids"), [30, 0, 7], [1], [25, 20, 18]))


def shares(dataset, size, workers, count, **arguments):
    """For each step, each rank's ids."""
    arguments = {"global_batch_size": size, "reader_pool_type": "dummy"} | arguments
    return list(zip(*ranks(GlobalBatchReader, dataset, workers, count, **arguments), strict=True))


def steps(*arguments, **keywords):
    return [sorted(flat(step)) for step in shares(*arguments, **keywords)]


def assert_fair(found, rows):
    counts = np.zeros(rows, int)
    for step in found:
        np.add.at(counts, step, 1)
        assert np.ptp(counts) <= 1


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [5, 12])
def test_each_step_has_the_same_rows_in_even_shares_for_any_number_of_ranks(dataset, way, size):
    alone = steps(dataset, size, 1, 250 // size, **WAYS[way])
    assert_fair(alone, 101)
    for workers in (3, 8):
        found = shares(dataset, size, workers, len(alone), **WAYS[way])
        assert [sorted(flat(step)) for step in found] == alone
        assert {len(share) for step in found for share in step} == {size // workers, -(-size // workers)}


@pytest.mark.parametrize("way", ["unshuffled", "unshuffled and held"])
def test_without_shuffling_the_steps_have_the_rows_in_stored_order(dataset, way):
    assert flat(shares(dataset, 12, 5, 20, **WAYS[way])) == [row % 101 for row in range(240)]


def test_each_pass_and_each_seed_has_an_order_of_its_own(dataset):
    first, second = np.split(np.array(flat(shares(dataset, 10, 1, 21, **STREAMED))[:202]), 2)
    other = flat(shares(dataset, 10, 1, 11, seed=1, **STREAMED))[:101]
    assert max(np.mean(first == each) for each in (second, other, np.arange(101))) < 0.15


def test_a_dataset_that_is_held_whole_has_the_order_of_one_batch_reader(dataset):
    alone = id_batches(BatchReader(dataset, batch_size=12), 20)
    assert steps(dataset, 12, 5, 20) == [sorted(batch) for batch in alone]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.release) for n in range(2, 24))])
def test_a_reader_restored_at_every_step_on_other_ranks_and_caches_goes_on_alike(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sizes = [*rng.integers(0, rng.choice([4, 20, 60]), rng.integers(1, 7)).tolist(), 3]
    rows = sum(sizes)
    table = {"id": np.arange(rows), "text": ["x" * n for n in rng.integers(20, size=rows)]}
    for index, part in enumerate(np.split(np.arange(rows), np.cumsum(sizes)[:-1])):
        write(tmp_path / "a" / f"{index}.parquet", pa.table(table).take(part))
    dataset, shuffle = open_dataset(tmp_path / "a"), bool(rng.random() < 0.8)
    arguments = {
        "global_batch_size": int(rng.integers(max(rows // 8, 1), rows // 2 + 4)),
        "seed": seed,
        "shuffle": shuffle,
        "window_bytes": int(rng.choice([1, 300, 1000, 2000, MIB])),
        "num_epochs": 2,
        "start_row": int(rng.choice([0, rows])),
        "group_by_length": ["text"] if shuffle and rng.random() < 0.4 else (),
        "transformation": DROPS if rng.random() < 0.3 else None,
    }
    whole, states = [], []
    with GlobalBatchReader(dataset, **arguments) as reader:
        while not reader.last_row_consumed:
            states.append(reader.state_dict())
            whole.append(sorted(next(reader).id))
    kept = [row for row in range(rows) if row % 3 or not arguments["transformation"]]
    assert sorted(flat(whole)) == sorted(2 * kept)
    for done, state in enumerate(states):
        workers, found = int(rng.choice([2, 3, 7, 8])), []
        for rank in range(workers):
            own = {
                "inmemory_cache_all": rng.random() < 0.3,
                "disk_cache_share": float(rng.choice([0, 0.25])),
                "reader_pool_type": rng.choice(["dummy", "thread"]),
            }
            reader = GlobalBatchReader(dataset, rank=rank, world_size=workers, **own, **arguments)
            reader.load_state_dict(state)
            found.append(id_batches(reader))
        assert [sorted(flat(step)) for step in zip(*found, strict=True)] == whole[done:]


@pytest.mark.parametrize("way", WAYS)
def test_a_new_batch_size_in_the_middle_of_a_pass_loses_and_repeats_no_row(dataset, way):
    found = steps(dataset, 12, 2, 3, **WAYS[way])
    found += steps(dataset, 7, 3, 2, start_row=36, resizes=[(36, 12)], **WAYS[way])
    later = {"start_row": 50, "resizes": [(36, 12), (50, 7)], **WAYS[way]}
    rest = steps(dataset, 10, 4, 20, **later)
    assert_fair(found + rest, 101)
    assert rest == steps(dataset, 10, 1, 20, **later)


def test_an_empty_share_has_the_columns_of_the_others(dataset):
    arguments = {
        "transformation": Transformation(batch_fn=lambda batch: {"x": np.ones((len(batch["id"]), 3), "f4")}),
        "augment_fn": lambda batch, rng: {**batch, "y": batch["x"][:, 0] > 0},
    }
    with GlobalBatchReader(dataset, global_batch_size=1, rank=1, world_size=2, **arguments) as reader:
        for batch in islice(reader, 2):
            assert {name: (each.shape, each.dtype) for name, each in batch._asdict().items()} == {
                "x": ((0, 3), np.float32),
                "y": ((0,), bool),
            }


def test_a_transformation_that_keeps_no_row_is_refused(dataset):
    with pytest.raises(ValueError, match="dropped every row"):
        steps(dataset, 50, 1, 1, transformation=Transformation(batch_fn=lambda batch: None))


def test_rows_that_the_dataset_leaves_out_change_no_step(dataset):
    train, val = dataset.split(0.3, seed=1)
    alone = steps(train, 10, 1, 15, **STREAMED)
    assert alone == steps(train, 10, 3, 15, **STREAMED)
    assert set(flat(alone)) == set(range(101)) - set(val.head(101)["id"])


def draws(batch, rng):
    ids = batch["id"]
    rng.permutation(len(ids))
    values = [
        rng.random(len(ids)),
        rng.normal(ids, 0.1) - ids,
        rng.integers(0, 2**40, size=(50, len(ids)))[7],
        rng.standard_normal((len(ids), 100, 100), dtype=np.float32)[:, 5, 5],
        rng.choice(2**40, len(ids)),
        rng.dirichlet([1, 2], size=len(ids))[:, 0],
        [each.random() for each in rng.spawn(len(ids))],
        np.full(len(ids), rng.beta(2, 2)),
    ]
    return {"id": ids, "values": np.column_stack(values)}


@pytest.mark.parametrize(
    ("transformation", "pool"),
    [
        (None, "dummy"),
        (DROPS, "thread"),
        (Transformation(batch_fn=lambda batch: {"id": batch["id"] + 1}), "dummy"),
        pytest.param(DROPS, "process", marks=pytest.mark.release),
    ],
)
def test_a_row_gets_the_same_random_draws_on_any_rank_and_after_a_resume(dataset, transformation, pool):
    def read(workers, first_step):
        found = {}
        for rank in range(workers):
            with GlobalBatchReader(
                dataset,
                global_batch_size=20,
                rank=rank,
                world_size=workers,
                start_row=20 * first_step,
                transformation=transformation,
                augment_fn=draws,
                reader_pool_type=pool,
                workers_count=1,
            ) as reader:
                for step, batch in zip(range(first_step, 5), reader, strict=False):
                    assert batch._fields == ("id", "values")
                    found |= {
                        (step, row): values
                        for row, values in zip(batch.id, batch.values.tolist(), strict=True)
                    }
        return found

    alone = read(1, 0)
    assert read(3, 0) == alone
    assert read(8, 3) == {key: values for key, values in alone.items() if key[0] >= 3}
    assert [len(set(column)) for column in zip(*alone.values(), strict=True)] == [len(alone)] * 7 + [5]


def test_rows_that_a_batch_function_adds_get_draws_of_their_own(dataset):
    twice = Transformation(batch_fn=lambda batch: {"id": np.repeat(batch["id"], 2)})
    drawn = steps(
        dataset, 9, 3, 4, transformation=twice, augment_fn=lambda b, rng: {"id": rng.random(len(b["id"]))}
    )
    assert len(set(flat(drawn))) == 2 * 9 * 4


@pytest.mark.parametrize("way", [{}, {"shuffle_buffer_size": 1600}], ids=["held", "streamed"])
def test_rows_of_like_length_share_a_step_on_any_number_of_ranks(tmp_path, way):
    lengths = np.random.default_rng(0).integers(1, 200, 3200)
    table = {"id": np.arange(3200), "text": ["x" * n for n in lengths]}
    dataset = open_dataset(write(tmp_path / "a", table, row_group_size=200))
    arguments = {"group_by_length": ["text"], **way} | ({"window_bytes": 1} if way else {})
    alone = steps(dataset, 16, 1, 200, **arguments)
    assert alone == steps(dataset, 16, 3, 200, **arguments)
    assert sorted(flat(alone)) == list(range(3200))
    # Random steps of 16 rows are padded to about 188, which is 1.9 times the mean.
    assert lengths[alone].max(axis=1).mean() < 1.2 * lengths.mean()


@pytest.mark.parametrize(
    ("row_group_rows", "arguments", "classes"),
    [(4000, {}, 9), (50, {"window_bytes": 5000}, 9), (4000, {"window_bytes": 5000}, 3)],
    ids=str,
)
def test_rows_sorted_by_label_give_mixed_steps(tmp_path, row_group_rows, arguments, classes):
    path = write(tmp_path / "a", {"id": np.arange(4000) // 400}, row_group_size=row_group_rows)
    found = shares(open_dataset(path), 64, 2, 60, **arguments)
    assert np.median([len(set(flat(step))) for step in found]) >= classes
    assert np.median([len(set(step[0])) for step in found]) >= classes - 1


@pytest.fixture
def counted(monkeypatch):
    """The rows that Parquet's decoder has given."""
    counts, read_chunks = Counter(), pipeline.read_chunks

    def counting(dataset, group, columns, footers, *rest):
        for chunk in read_chunks(dataset, group, columns, footers, 100):
            counts["rows"] += chunk.num_rows
            yield chunk

    monkeypatch.setattr(pipeline, "read_chunks", counting)
    return counts


def decoded(dataset, counted, reader_class, workers, **arguments):
    """For each rank, the rows that it decoded in a pass, those that it transformed, and those that it got."""

    def count(batch):
        counted["transformed"] += len(batch["id"])
        return batch

    arguments = {"num_epochs": 1, "reader_pool_type": "dummy", "window_bytes": 64_000} | arguments
    arguments["disk_cache_share"] = 0  # A rank must not gain from what another has decoded.
    found = []
    for rank in range(workers):
        counted.clear()
        steps = Transformation(after=[count])
        reader = reader_class(dataset, rank=rank, world_size=workers, transformation=steps, **arguments)
        rows = len(flat(id_batches(reader)))
        found.append((counted["rows"], counted["transformed"], rows))
    return np.transpose(found)


WORKERS = [1, *(pytest.param(each, marks=pytest.mark.release) for each in (2, 3, 8)), 7]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("size", [pytest.param(8, marks=pytest.mark.release), 60, 1000])
@pytest.mark.parametrize("groups", [pytest.param(48, marks=pytest.mark.release), 240])
def test_a_rank_decodes_little_more_than_its_share(tmp_path, counted, groups, size, workers):
    dataset = open_dataset(write(tmp_path / "a", {"id": np.arange(24_000)}, row_group_size=24_000 // groups))
    read, transformed, rows = decoded(dataset, counted, GlobalBatchReader, workers, global_batch_size=size)
    assert transformed.tolist() == rows.tolist()
    assert (rows <= read).all()
    # At each edge a rank may share a lane of 500 rows, and rounding may take it a few rows further.
    assert (read <= rows + 2 * 520).all()
    assert read.sum() <= 24_000 + 2 * 500 * (workers - 1)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("size", [pytest.param(8, marks=pytest.mark.release), 240])
@pytest.mark.parametrize("groups", [1, pytest.param(3, marks=pytest.mark.release), 10])
def test_few_large_row_groups_cost_about_what_they_cost_any_reader(tmp_path, counted, groups, size, workers):
    dataset = open_dataset(write(tmp_path / "a", {"id": np.arange(12_000)}, row_group_size=12_000 // groups))
    read, transformed, rows = decoded(dataset, counted, GlobalBatchReader, workers, global_batch_size=size)
    apart = decoded(dataset, counted, BatchReader, workers, batch_size=-(-size // workers))[0]
    assert transformed.tolist() == rows.tolist()
    assert read.sum() <= 1.5 * apart.sum()


def test_a_rank_that_keeps_its_rows_reads_them_once_and_keeps_little_more(tmp_path, counted):
    dataset = open_dataset(write(tmp_path / "a", {"id": np.arange(9600)}, row_group_size=100))
    arguments = {"global_batch_size": 600, "inmemory_cache_all": True, "num_epochs": 4}
    read, _, rows = decoded(dataset, counted, GlobalBatchReader, 3, **arguments)
    assert (read <= rows / 4 + 2 * 9600 / 48).all()


@pytest.mark.release
@pytest.mark.parametrize("shuffle", [True, False])
def test_memory_is_that_of_the_windows_and_the_lanes(tmp_path, shuffle):
    cells = pa.array([[0.5] * 1000] * 8)
    dataset = open_dataset(write(tmp_path / "a", {"x": pa.chunked_array([cells] * 500)}, row_group_size=8))
    arguments = {"global_batch_size": 16, "num_epochs": 1, "window_bytes": MIB, "shuffle": shuffle}
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        with GlobalBatchReader(dataset, **arguments) as reader:
            most = max(tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() for _ in reader)
    finally:
        tracemalloc.stop()
    assert most - before < 12 * MIB < 500 * cells.nbytes / 2


def test_a_reader_that_is_dropped_is_freed_without_the_garbage_collector(dataset):
    reader = GlobalBatchReader(dataset, global_batch_size=4, **STREAMED)
    next(reader)
    gc.disable()
    try:
        gone, reader = weakref.ref(reader), None
        assert gone() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("shuffle", [True, False])
def test_planning_for_1024_ranks_on_a_million_row_groups_is_cheap(shuffle):
    began = time.process_time()
    plan = GlobalPlan(np.full(10**6, 30_000), window_rows=10**6, lanes=128, shuffle=shuffle)
    parts = list(islice(plan.windows(Share(32_768, 700, 1024, shuffle), 45 * 10**9), 3))
    assert time.process_time() - began < 1
    assert [len(part.positions) for part in parts] == [pytest.approx(30 * 32, abs=32)] * 3


@pytest.mark.parametrize("transformation", [None, DROPS], ids=["plain", "drops"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_loaders_hand_on_the_same_steps(dataset, in_memory, transformation):
    def epochs(rank, workers):
        with GlobalBatchReader(
            dataset, global_batch_size=5, rank=rank, world_size=workers, transformation=transformation
        ) as reader:
            arguments = {"reader": reader, "batch_size": reader.batch_size, "limit_step_per_epoch": 10}
            if in_memory:
                loader = InMemoryLoader(num_epochs=None, shuffle=True, **arguments)
                return [batch["id"].tolist() for _ in range(2) for batch in loader]
            loader = NumpyInfiniteAsyncDataLoader(shuffling_queue_capacity=0, **arguments)
            found = [batch["id"].tolist() for _ in range(2) for batch in loader]
            loader.close_async_loader()
            return found

    alone = [sorted(step) for step in epochs(0, 1)]
    assert alone[:10] != alone[10:]
    assert not in_memory or sorted(flat(alone[:10])) == sorted(flat(alone[10:]))
    for workers in (3, 8):
        found = zip(*(epochs(rank, workers) for rank in range(workers)), strict=True)
        assert [sorted(flat(step)) for step in found] == alone


@pytest.mark.parametrize("workers", [1, 3, 8])
@pytest.mark.parametrize(("count", "expected"), [(3, range(18)), (19, [*range(101), *range(12)])])
def test_a_fixed_number_of_validation_steps_takes_the_first_rows(dataset, workers, count, expected):
    found = Counter()
    for rank in range(workers):
        options = ReaderOptions(
            train=dataset,
            val=dataset,
            global_val_batch_size=6,
            val_steps=count,
            exact_validation=False,
            rank=rank,
            size=workers,
        )
        batches = id_batches(reader := options.val_reader(), 2 * count)
        found.update(flat([batch for step, batch in enumerate(batches) if not reader.is_filler(step)]))
    assert found == Counter([*expected, *expected])


def test_an_empty_share_does_not_wait_to_fill_a_shuffling_queue(dataset):
    with GlobalBatchReader(dataset, global_batch_size=1, rank=1, world_size=2) as reader:
        loader = NumpyDataLoader(reader, 1, shuffling_queue_capacity=8, limit_step_per_epoch=3)
        assert [len(batch["id"]) for batch in loader] == [0, 0, 0]


def test_more_workers_than_can_read_apart_are_reported(dataset, monkeypatch, caplog):
    monkeypatch.setattr(pipeline, "_OPEN_GROUPS_BYTES", 1)
    GlobalBatchReader(dataset, global_batch_size=8, **STREAMED).stop()
    assert "times its share" not in caplog.text
    GlobalBatchReader(dataset, global_batch_size=8, world_size=4, **STREAMED).stop()
    assert "each of 4 workers decodes several times its share" in caplog.text


def test_a_data_module_that_sets_a_workers_batch_size_gets_it(dataset):
    options = ReaderOptions(train=dataset, val=None, global_batch_size=7, batch_size=3, size=3)
    for batch_size, expected in [(3, [3, 2, 2]), (5, [5, 5, 5])]:
        found = []
        for rank in range(3):
            own = {"train_batch_size": batch_size, "cur_shard": rank, "shard_count": 3}
            with PetastormDataModule("", None, has_val=False, reader_options=options, **own) as module:
                found.append(len(next(iter(module.train_data()))["id"]))
        assert found == expected


def test_petastorm_is_refused_a_global_batch(dataset):
    with pytest.raises(ValueError, match="Use the native reader"):
        ReaderOptions(train=dataset, val=None, global_batch_size=6, engine="petastorm").train_reader()


@pytest.mark.parametrize("arguments", [{"global_batch_size": 0}, {"world_size": 0}, {"rank": 1}])
def test_a_size_or_rank_out_of_range_is_refused(dataset, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        GlobalBatchReader(dataset, **{"global_batch_size": 4} | arguments)
