import datetime as dt
import itertools
import os
import pickle
import subprocess
import sys
import threading
from decimal import Decimal

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

from data_loaders.petastorm import NoDataAvailableError, TransformSpec, make_batch_reader, make_reader
from data_loaders.petastorm.predicates import (
    in_intersection,
    in_lambda,
    in_negate,
    in_pseudorandom_split,
    in_reduce,
    in_set,
)

pytestmark = pytest.mark.usefixtures("no_reader_thread_is_left")

BOTH = pytest.mark.parametrize("make", [make_reader, make_batch_reader])


def read(make, url, **arguments):
    with make(url, **{"shuffle_row_groups": False, **arguments}) as reader:
        return list(reader)


def ids_of(items):
    return [n for item in items for n in np.ravel(item.id).tolist()]


def ids(make, url, **arguments):
    return ids_of(read(make, url, **arguments))


def test_a_batch_is_a_row_group_with_lists_stacked_and_partitions_as_columns(plain):
    batches = read(make_batch_reader, plain)
    assert [batch.id.tolist() for batch in batches] == np.arange(60).reshape(6, 10).tolist()
    assert batches[2].pair.tolist() == [[n, -n] for n in range(20, 30)]
    assert (batches[2].text[0], batches[2].part.tolist()) == ("t20", [1] * 10)
    assert all(column.flags.writeable for column in batches[0])


def test_a_row_is_a_picklable_namedtuple(plain):
    with make_reader(plain, ["id", "text"], shuffle_row_groups=False) as reader:
        row = reader.next()
        assert (reader.batched_output, list(reader.schema.fields)) == (False, ["id", "text"])
        assert row == reader.schema.make_namedtuple(text="t0", id=0)
    assert pickle.loads(pickle.dumps(row))._replace(id=5)._asdict() == {"id": 5, "text": "t0"}


@BOTH
def test_names_that_are_no_identifiers_are_kept(make, written):
    [item] = read(make, written(**{"a b": [1], "class": [2], "é.x": [3]}))
    assert {name: int(np.sum(value)) for name, value in item._asdict().items()} == {
        "a b": 1,
        "class": 2,
        "é.x": 3,
    }


@BOTH
def test_schema_fields_match_whole_names(make, plain):
    assert read(make, plain, schema_fields=["pa.*", "i"])[0]._fields == ("pair", "part")
    with pytest.raises(ValueError, match=r"leaves none of \['id', 'pair'"):
        make(plain, schema_fields=["i"])


NOON = dt.datetime(2020, 2, 29, 12)
WITH_NULLS = {
    "count": [1, None],
    "hash": [2**60 + 1, None],
    "flag": [True, None],
    "text": ["é", None],
    "raw": [b"a\0", None],
    "price": [Decimal("1.10"), None],
    "day": [NOON.date(), None],
    "time": pa.array([NOON, None], pa.timestamp("us", "UTC")),
    "array": [[[1.5], [2.5]], None],
}


@pytest.mark.filterwarnings("error")
def test_rows_keep_their_types_and_a_null_is_none(written):
    first, second = read(make_reader, written(**WITH_NULLS))
    assert first[:-1] == (1, 2**60 + 1, True, "é", b"a\0", Decimal("1.10"), NOON.date(), np.datetime64(NOON))
    assert (type(first.count), first.array.tolist()) == (np.int64, [[1.5], [2.5]])
    assert second == (None,) * len(WITH_NULLS)


def test_in_a_batch_a_null_is_nan_unless_that_would_round_a_value(written):
    [batch] = read(make_batch_reader, written(**WITH_NULLS))
    np.testing.assert_array_equal(batch.count, [1, np.nan])
    assert (batch.day.tolist(), batch.time.tolist()) == ([NOON.date(), None], [NOON, None])
    for name in ("hash", "flag", "text", "raw", "price"):
        assert getattr(batch, name).tolist() == WITH_NULLS[name]
    assert batch.array[1] is None


def test_ragged_lists_come_as_an_array_for_each_row(written):
    [batch] = read(make_batch_reader, written(x=[[1], [], [2, 3]]))
    assert [row.tolist() for row in batch.x] == [[1], [], [2, 3]]


@BOTH
def test_a_struct_is_left_out_with_a_warning_unless_it_is_named(make, written):
    url = written(id=[1], point=[{"x": 2}])
    with pytest.warns(UserWarning, match="'point'"):
        assert read(make, url)[0]._fields == ("id",)
    assert np.ravel(read(make, url, schema_fields=["point"])[0].point).tolist() == [{"x": 2}]


@BOTH
def test_the_order_follows_the_seed_and_the_pass_but_not_the_pool(make, plain):
    def order(seed, **pool):
        return ids(make, plain, seed=seed, shuffle_row_groups=True, shuffle_rows=True, num_epochs=2, **pool)

    both = order(0)
    assert both == order(0, reader_pool_type="dummy") == order(0, workers_count=3, results_queue_size=1)
    assert both != order(1)
    assert order(None) != order(None)
    assert both[:60] != both[60:]
    assert sorted(both[:60]) == sorted(both[60:]) == list(range(60))


@BOTH
@pytest.mark.parametrize(("name", "value"), [("workers_count", 0), ("reader_pool_type", "fibre")])
def test_a_bad_pool_is_refused_before_any_file_is_opened(make, tmp_path, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        make(tmp_path / "absent", **{name: value})


def test_each_kind_of_shuffling_works_alone(plain):
    def groups(**arguments):
        return [batch.id.tolist() for batch in read(make_batch_reader, plain, seed=3, **arguments)]

    stored = groups()
    assert sorted(groups(shuffle_row_groups=True)) == stored != groups(shuffle_row_groups=True)
    assert list(map(sorted, groups(shuffle_rows=True))) == stored != groups(shuffle_rows=True)
    assert groups(shuffle_row_drop_partitions=2) == np.arange(60).reshape(12, 5).tolist()
    assert groups(shuffle_row_drop_partitions=99) == [[n] for n in range(60)]


@BOTH
def test_row_group_i_belongs_to_shard_i_mod_n(make, plain):
    for shard in range(4):
        seen = ids(make, plain, cur_shard=shard, shard_count=4, shuffle_row_groups=True)
        assert sorted(seen) == [n for n in range(60) if n // 10 % 4 == shard]
    with pytest.raises(NoDataAvailableError, match=r"6 row groups.*shard_count=7"):
        make(plain, cur_shard=0, shard_count=7)


@BOTH
def test_a_reader_is_reset_only_at_its_end_and_is_not_read_once_stopped(make, plain):
    with make(plain) as reader:
        first = next(reader)
        with pytest.raises(NotImplementedError):
            reader.reset()
        assert not reader.last_row_consumed
        assert sorted(ids_of([first, *reader])) == list(range(60))
        assert reader.last_row_consumed
        reader.reset()
        assert sorted(ids_of(reader)) == list(range(60))
    with pytest.raises(RuntimeError, match="stopped"):
        next(reader)


def test_an_endless_reader_repeats(plain):
    with make_reader(plain, num_epochs=None, shuffle_row_groups=False) as reader:
        assert ids_of(itertools.islice(reader, 150)) == [n % 60 for n in range(150)]


def test_stop_frees_a_consumer_that_waits_for_a_transformation(plain):
    entered, release = threading.Event(), threading.Event()
    spec = TransformSpec(lambda row: (entered.set(), release.wait(60), row)[-1])
    with make_reader(plain, transform_spec=spec) as reader:
        stopper = threading.Thread(target=lambda: entered.wait(60) and reader.stop())
        stopper.start()
        assert list(reader) == []
        release.set()
        stopper.join()


@BOTH
def test_a_large_row_group_is_streamed_in_pieces(make, written, monkeypatch):
    monkeypatch.setattr("data_loaders.petastorm.reader.PIECE_BYTES", 1 << 20)
    wide = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(3000 * 1000), 1000)
    url = written(id=np.arange(3000), wide=wide)
    del wide
    before, seen, peak = pa.total_allocated_bytes(), [], 0
    with make(url, reader_pool_type="dummy") as reader:
        for item in reader:
            seen += ids_of([item])
            peak = max(peak, pa.total_allocated_bytes() - before)
    assert seen == list(range(3000))
    assert peak < 24_000_000 * 2 / 3


def test_a_row_function_gets_decoded_rows_and_may_add_remove_and_drop(plain):
    def change(row):
        return {**row, "size": np.float32(len(row["text"]))} if row["id"] % 9 == 0 else None

    spec = TransformSpec(change, [("size", np.float32, (), False)], removed_fields=["text", "pair"])
    rows = read(make_reader, plain, transform_spec=spec)
    assert rows[0]._fields == ("id", "part", "size")
    assert rows[:3] == [(0, 0, 2), (9, 0, 2), (18, 0, 3)]


def test_a_batch_function_gets_a_pandas_frame_and_its_arrays_are_stacked(plain):
    def change(frame):
        frame["grid"] = frame["pair"].map(lambda pair: np.outer(pair, [1, 2]))
        return frame[frame["id"] > 17]

    spec = TransformSpec(change, [("grid", np.int64, (2, 2), False)], selected_fields=["grid", "id"])
    first, *others = read(make_batch_reader, plain, transform_spec=spec)
    assert (first._fields, first.id.tolist(), len(others)) == (("grid", "id"), [18, 19], 4)
    assert first.grid[0].tolist() == [[18, 36], [-18, -36]]


@pytest.mark.filterwarnings("error")
def test_a_function_that_changes_nothing_leaves_a_batch_as_it_was(written):
    url = written(**{name: values[:1] for name, values in WITH_NULLS.items()}, words=[["a", "b"]])
    [stored] = read(make_batch_reader, url)
    [same] = read(make_batch_reader, url, transform_spec=TransformSpec(lambda frame: frame))
    for one, other in zip(stored, same, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


@BOTH
def test_a_process_pool_transforms_in_another_process(make, plain):
    def tag(rows):
        rows["pid"] = os.getpid()
        return rows

    spec = TransformSpec(tag, [("pid", np.int64, (), False)])
    items = read(make, plain, transform_spec=spec, reader_pool_type="process", workers_count=1)
    assert ids_of(items) == list(range(60))
    assert os.getpid() not in np.ravel(items[0].pid)


@pytest.mark.parametrize(
    ("make", "function", "reason"),
    [
        (make_reader, lambda row: {"id": 1}, r"lacks \['pair', 'text', 'part'\]"),
        (make_reader, lambda row: {**row, "new": 1}, r"\['new'\].*edit_fields"),
        (make_reader, list, "returned list"),
        (make_reader, lambda row: int(row["text"]), "invalid literal"),
        (make_batch_reader, lambda frame: frame.assign(new=1), r"\['new'\].*edit_fields"),
        (make_batch_reader, dict, "pandas DataFrame"),
    ],
)
def test_a_faulty_function_fails_every_later_read(make, function, reason, plain):
    with make(plain, transform_spec=TransformSpec(function)) as reader:
        for _ in range(2):
            with pytest.raises(ValueError, match=reason):
                next(reader)


def test_a_transform_spec_is_checked(plain):
    with pytest.raises(ValueError, match="both"):
        TransformSpec(removed_fields=["a"], selected_fields=["b"])
    with pytest.raises(ValueError, match="edit_fields"):
        TransformSpec(edit_fields=["a"])
    with pytest.warns(UserWarning, match=r"removed_fields names \['nope'\]"):
        [row, *_] = read(make_reader, plain, transform_spec=TransformSpec(removed_fields=["nope", "id"]))
    assert row._fields == ("pair", "text", "part")


@BOTH
@pytest.mark.parametrize(
    ("choice", "keeps"),
    [
        ({"predicate": in_set(["t3", "t41"], "text")}, lambda n: n in (3, 41)),
        ({"predicate": in_negate(in_set([1], "part"))}, lambda n: n // 20 != 1),
        ({"predicate": in_intersection([-7, 8], "pair")}, lambda n: n in (7, 8)),
        ({"predicate": in_lambda(["id"], lambda n, k: n % k == 0, 7)}, lambda n: n % 7 == 0),
        ({"predicate": in_reduce([in_set([2], "part"), in_set([1], "id")], any)}, lambda n: n > 39 or n == 1),
        ({"filters": [("part", "=", 2)]}, lambda n: n >= 40),
        (
            {"filters": [[("part", ">", 0), ("id", "<", 23)], [("text", "in", ["t5"])]]},
            lambda n: n in (5, 20, 21, 22),
        ),
        ({"filters": [("id", ">", 56)], "predicate": in_set([1, 58], "id")}, lambda n: n == 58),
    ],
)
def test_predicates_and_filters_choose_rows_by_any_column(make, choice, keeps, plain):
    assert ids(make, plain, schema_fields=["id"], **choice) == list(filter(keeps, range(60)))


@BOTH
def test_a_pseudorandom_split_puts_rows_where_petastorm_does(make, plain):
    parts = [ids(make, plain, predicate=in_pseudorandom_split([0.2, 0.8], n, "id")) for n in range(2)]
    assert parts[0] == [0, 1, 3, 13, 22, 25, 48, 49, 52, 53, 55, 56, 57]  # from Petastorm 0.13.1
    assert sorted(parts[0] + parts[1]) == list(range(60))


def test_a_partition_that_is_ruled_out_is_not_read(tmp_path):
    for part in "ab":
        (tmp_path / f"k={part}").mkdir()
        pq.write_table(pa.table({"id": [ord(part)]}), tmp_path / f"k={part}" / "0.parquet")
    with make_batch_reader(tmp_path, predicate=in_lambda(["k"], lambda k: k.startswith("b"))) as reader:
        (tmp_path / "k=a" / "0.parquet").unlink()
        assert ids_of(reader) == [ord("b")]


@BOTH
def test_an_endless_reader_that_keeps_no_row_fails_instead_of_hanging(make, plain):
    with pytest.raises(NoDataAvailableError, match="no rows"):
        make(plain, num_epochs=None, filters=[("part", "=", 9)])
    with pytest.raises(NoDataAvailableError, match="dropped"):
        read(make, plain, num_epochs=None, transform_spec=TransformSpec(lambda rows: None))
    with pytest.warns(UserWarning, match="no rows"):
        assert read(make, plain, filters=[("part", "=", 9)]) == []


@BOTH
@pytest.mark.parametrize(
    "argument",
    [
        {"hdfs_driver": "libhdfs3"},
        {"pyarrow_serialize": True},
        {"zmq_copy_buffers": False},
        {"convert_early_to_numpy": True},
        {"shard_seed": 1},
        {"cache_type": "local-disk"},
        {"cache_location": "cache"},
        {"cache_size_limit": 1},
        {"cache_row_size_estimate": 1},
        {"cache_extra_settings": {"shards": 1}},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_an_argument_without_effect_says_so_at_the_callers_line(make, argument, plain):
    with pytest.warns(UserWarning, match=f"{next(iter(argument))} has no effect") as caught:
        assert len(ids(make, plain, **argument)) == 60
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_petastorms_neutral_values_are_accepted_quietly(plain):
    neutral = {"hdfs_driver": "libhdfs", "pyarrow_serialize": False, "cache_type": "null", "filters": []}
    assert len(read(make_reader, plain, rowgroup_selector=None, **neutral)) == 60


@pytest.mark.parametrize(
    "argument",
    [
        {"rowgroup_selector": object()},
        {"schema_fields": "id"},
        {"reader_pool_type": "fibre"},
        {"workers_count": 0},
        {"num_epochs": 0},
        {"seed": 0.5},
        {"cur_shard": 0},
        {"cur_shard": 2, "shard_count": 2},
        {"transform_spec": abs},
        {"predicate": abs},
        {"predicate": in_set([1], "nope")},
        {"filters": [("nope", "=", 1)]},
        {"filters": [("id", "~", 1)]},
        {"filters": [("text", "=", 1)]},
        {"filters": "id > 1"},
        {"filesystem": object()},
        {"shufle_rows": True},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_a_bad_argument_is_named_before_any_row_is_read(argument, plain):
    with pytest.raises((ValueError, TypeError), match=next(iter(argument))):
        make_batch_reader(plain, **argument)


def test_files_can_be_listed_and_a_file_system_given(written, request):
    path = written(id=[1, 2]) / "data.parquet"
    memory = fsspec.filesystem("memory")
    memory.pipe_file("/petastorm-readers/0.parquet", path.read_bytes())
    request.addfinalizer(lambda: memory.rm("/petastorm-readers", recursive=True))
    assert ids(make_batch_reader, [path.as_uri()], filesystem=pyarrow.fs.LocalFileSystem()) == [1, 2]
    assert ids(make_batch_reader, "/petastorm-readers", filesystem=memory) == [1, 2]


def test_a_program_that_never_stops_its_reader_exits_and_imports_no_framework(plain):
    program = f"""
import sys
from data_loaders.petastorm import make_batch_reader, make_reader
from data_loaders.petastorm.spark import SparkDatasetConverter
readers = [make({plain!r}, num_epochs=None) for make in (make_reader, make_batch_reader)]
[next(reader) for reader in readers]
print(sorted({{"torch", "pyspark", "tensorflow", "horovod_spark_ext"}} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout.strip(), result.stderr) == (0, "[]", "")
