"""Vocabularies, means and hashes on the reading side, against NumPy, exact fractions and libxxhash."""

import datetime
import decimal
import json
import statistics
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_loaders import BatchReader, ColumnOptions, Preprocessing, Transformation, open_dataset
from data_loaders.preprocessing import statistics as summaries
from data_loaders.preprocessing import tally


def written(folder, columns, files=1, group_rows=None, seed=None):
    table = pa.table(columns)
    if seed is not None:
        table = table.take(np.random.default_rng(seed).permutation(len(table)))
    folder.mkdir()
    for number, rows in enumerate(np.array_split(np.arange(len(table)), files)):
        pq.write_table(table.take(rows), folder / f"{number}.parquet", row_group_size=group_rows)
    return folder


def opened(folder, **options):
    return open_dataset(folder, options=ColumnOptions(**options))


def read(dataset, *steps, **settings):
    settings = {"batch_size": dataset.num_rows, "shuffle": False, "num_epochs": 1} | settings
    with BatchReader(dataset, transformation=Transformation(before=steps), **settings) as reader:
        return next(reader)


def test_means_and_deviations_are_exact_however_the_rows_are_stored(tmp_path):
    rng = np.random.default_rng(0)
    columns = {
        "normal": rng.normal(3, 2, 20_000),
        "offset": 1e15 + rng.integers(0, 100, 20_000) / 8,
        "wide": rng.normal(size=20_000) * 10.0 ** rng.integers(-30, 30, 20_000),
        "huge": rng.normal(size=20_000) * 1e300,
        "count": rng.integers(-(2**40), 2**40, 20_000),
    }
    learnt = [
        Preprocessing.learn(
            opened(written(tmp_path / str(files), columns, files, rows, files), continuous_cols=[*columns])
        )
        for files, rows in ((1, None), (3, 700), (8, 5000))
    ]
    assert learnt[0] == learnt[1] == learnt[2]
    for name, values in columns.items():
        assert learnt[0].means[name] == statistics.mean(values.tolist())  # It sums fractions.
    for name in ("normal", "wide", "count"):
        assert learnt[0].stds[name] == pytest.approx(columns[name].std(), rel=1e-13)
    assert learnt[0].stds["offset"] == pytest.approx((columns["offset"] - 1e15).std(), rel=1e-13)
    assert learnt[0].stds["huge"] == pytest.approx((columns["huge"] / 1e300).std() * 1e300, rel=1e-13)


def test_every_kind_of_number_is_standardised_and_what_is_missing_stands_at_the_mean(tmp_path):
    day, noon = datetime.date(2024, 1, 1), datetime.datetime(2024, 1, 1, 12)
    steps = [0, 1, 5, None]

    def each(make):
        return [None if step is None else make(step) for step in steps]

    columns = {
        "nan": [0, 1, 5, np.nan],
        "infinite": [0, 1, 5, -np.inf],
        "byte": pa.array(steps, pa.int8()),
        "id": each(lambda step: 2**52 + step * 2),
        "decimal": each(lambda step: decimal.Decimal(step) / 4),
        "date": each(lambda step: day + datetime.timedelta(step)),
        "time": pa.array(each(lambda step: noon + datetime.timedelta(seconds=step)), pa.timestamp("ns")),
        "flag": [False, True, None, None],
        "constant": [7.5] * 4,
        "empty": pa.nulls(4, pa.float64()),
    }
    dataset = opened(written(tmp_path / "rows", columns), continuous_cols=[*columns], float_dtype="float32")
    with pytest.warns(UserWarning, match=r"\['empty'\] have no finite value"):
        preprocessing = Preprocessing.learn(dataset)
    batch = read(dataset, preprocessing)
    assert batch._fields == ("continuous",) and batch.continuous.dtype == np.float32
    scores = [*(np.array([0, 1, 5]) - 2) / np.std([0, 1, 5]), 0]
    np.testing.assert_allclose(batch.continuous.T, [scores] * 7 + [[-1, 1, 0, 0]] + [[0] * 4] * 2, rtol=1e-6)
    later = preprocessing({name: pa.nulls(1) for name in columns} | {"constant": np.array([1e9])})
    assert not later["continuous"].any()


def test_a_vocabulary_has_the_most_frequent_values_that_are_not_rare_in_ascending_order(tmp_path):
    words = ["é"] * 5 + ["b"] * 3 + ["d", "c", "", ""] * 2 + ["once", None, None]
    dataset = opened(written(tmp_path / "rows", {"word": words}, 3, seed=0), categorical_cols=["word"])
    for settings, expected in (
        ({}, ["", "b", "c", "d", "é"]),
        ({"max_categories": 4}, ["", "b", "c", "é"]),
        ({"min_category_count": 1}, ["", "b", "c", "d", "once", "é"]),
        ({"min_category_count": 4}, ["", "é"]),
    ):
        assert Preprocessing.learn(dataset, **settings).vocabularies == {"word": expected}
    encoded = Preprocessing.learn(dataset)({"word": pa.array(["é", "once", None, "new", ""])})
    assert encoded["categorical"].tolist() == [[5], [0], [0], [0], [1]]


def test_categories_of_any_type_survive_json_and_match_in_a_narrower_type(tmp_path):
    days = [datetime.date(2024, 1, 2), datetime.date(2024, 1, 1), None]
    columns = {
        "long": [2**40, 7, None] * 2,
        "double": [0.1, -0.0, np.nan, 0.1, 0.0, None],
        "flag": [True, False, None] * 2,
        "bytes": [b"\xff", b"\x00", None] * 2,
        "day": days * 2,
        "coded": pa.array(["z", "a", None] * 2).dictionary_encode(),
    }
    dataset = opened(written(tmp_path / "rows", columns), categorical_cols=[*columns])
    preprocessing = Preprocessing.from_dict(json.loads(json.dumps(Preprocessing.learn(dataset).to_dict())))
    batch = read(dataset, preprocessing)
    assert batch.categorical.dtype == np.int64
    assert batch.categorical.T.tolist() == [[2, 1, 0] * 2] * 6
    nulls = dict.fromkeys(columns, pa.nulls(2, pa.string()))
    for name, cells, expected in (
        ("long", pa.array([7, 8], pa.int8()), [1, 0]),
        ("long", pa.array([7.0, np.nan]), [1, 0]),
        ("double", pa.array([0.1, 0.2], pa.float32()), [2, 0]),
        ("coded", pa.array([np.nan, None]), [0, 0]),
    ):
        assert preprocessing(nulls | {name: cells})["categorical"].sum(1).tolist() == expected
    with pytest.raises(ValueError, match="'long' holds string, but it held integer values"):
        preprocessing(nulls | {"long": pa.array(["7", None])})


def test_a_large_vocabulary_finds_the_values_of_a_small_batch(tmp_path):
    words = [f"word {number:05}" for number in range(6000)]
    dataset = opened(written(tmp_path / "rows", {"word": words * 2}), categorical_cols=["word"])
    encoded = Preprocessing.learn(dataset)({"word": pa.array(["word 05999", None, "word", "word 00000"])})
    assert encoded["categorical"].tolist() == [[6000], [0], [0], [1]]


@pytest.mark.parametrize("cap", [5, 200])
def test_a_column_with_too_many_values_to_count_gets_one_vocabulary_in_any_order(tmp_path, monkeypatch, cap):
    for module in (tally, summaries):
        monkeypatch.setattr(module, "MOST_DISTINCT", 200)
    monkeypatch.setattr(tally, "_WAITING_ROWS", 100)
    ids = np.sort(np.random.default_rng(0).zipf(1.3, 20_000))
    counts = Counter(ids.tolist())
    frequent = sorted((each for each in counts if counts[each] > 100), key=lambda each: (-counts[each], each))
    assert len(counts) > 1000 and len(frequent) > 5
    for files, seed in ((1, None), (3, 1), (8, None)):
        folder = written(tmp_path / str(files), {"id": ids, "text": ids.astype(str)}, files, 500, seed)
        learnt = Preprocessing.learn(opened(folder, categorical_cols=["id", "text"]), max_categories=cap)
        assert learnt.vocabularies["id"] == sorted(frequent[:cap])
        assert learnt.vocabularies["text"] == sorted(map(str, frequent[:cap]))


@pytest.mark.parametrize("pool", ["thread", pytest.param("process", marks=pytest.mark.release)])
def test_a_reader_shuffles_the_features_with_their_rows_and_a_transformation_gets_them(tmp_path, pool):
    ids = np.arange(600)
    columns = {"id": ids, "kind": (ids % 3).astype(str), "month": ids % 4, "size": ids * 2.0}
    options = {"categorical_cols": ["kind", "month"], "continuous_cols": ["size", "month"]}
    dataset = open_dataset(
        written(tmp_path / "rows", columns, 3), columns=["id"], options=ColumnOptions(**options)
    )
    negate = lambda batch: batch | {"continuous": -batch["continuous"]}  # noqa: E731
    transformation = Transformation(batch_fn=negate, before=[Preprocessing.learn(dataset)])
    with BatchReader(
        dataset, batch_size=50, shuffle_buffer_size=100, transformation=transformation, reader_pool_type=pool
    ) as reader:
        assert {name: each.shape for name, each in reader.schema.fields.items()} == {
            "id": (),
            "categorical": (2,),
            "continuous": (2,),
        }
        batch = next(reader)
    assert batch.categorical.T.tolist() == [(batch.id % 3 + 1).tolist(), (batch.id % 4 + 1).tolist()]
    np.testing.assert_allclose(batch.continuous[:, 0], (ids.mean() - batch.id) / ids.std(), rtol=1e-6)


def test_columns_that_cannot_be_encoded_or_hashed_are_refused(tmp_path):
    folder = written(tmp_path / "rows", {"word": ["a", "a"], "size": [0.5, 1.5], "ids": [[1], [2]]})
    for options, message in (
        ({"continuous_cols": ["word"]}, "holds text. Cast it to a number"),
        ({"categorical_cols": ["ids"]}, "not one value a row"),
        ({"categorical_cols": "word"}, "must be a list of different names"),
        ({"hash_cols": {"size": 10}}, "Integers, text, bytes and arrays"),
        ({"hash_cols": {"absent": 10}}, "the columns that are read"),
        ({"hash_cols": {"word": 1}}, "at least 2"),
        ({"hash_cols": {"word": 9}, "categorical_cols": ["word"]}, "both hashed and encoded"),
        ({"hash_cols": {"word": 9}, "on_null": {"word": "none"}}, "gives a null row 0"),
    ):
        with pytest.raises(ValueError, match=message):
            opened(folder, **options)
    dataset = opened(folder, continuous_cols=["size"])
    with pytest.raises(ValueError, match="the reader needs transformation="):
        read(dataset)
    with pytest.raises(ValueError, match=r"encodes \['size'\], so open the dataset"):
        read(opened(folder), Preprocessing.learn(dataset))


def test_hashes_are_those_that_every_release_must_give(tmp_path):
    # libxxhash's XXH64 gave these, with seed 42. The contract's tests compare many more with Spark's.
    signed = [-7444071767201028348, -4294468057691064905, -2287857623996275449]
    signed += [-5252525462095825812, 3858142552250413010, -2864211556195259663]
    columns = {"word": ["", "Spark", "é" * 40], "long": [0, -1, 7], "int": pa.array([0, -1, 7], pa.int32())}
    batch = read(opened(written(tmp_path / "rows", columns), hash_cols=dict.fromkeys(columns, 10_000_000)))
    rows = [1 + each % 9_999_999 for each in signed]
    assert (batch.word.tolist(), batch.long.tolist(), batch.int.tolist()) == (rows[:3], rows[3:], rows[3:])
    assert batch.word.dtype == batch.int.dtype == np.int64


def test_nulls_and_padding_are_row_0_and_no_value_is(tmp_path):
    columns = {
        "word": ["a", "", None],
        "padded": [["a", None, ""], [], None],
        "ragged": [["a", None, ""], None, ["a"]],
        "nested": [[["a", ""], None], None, [["", "a"], ["a", "a"]]],
        **{f"id{number}": [0, None, 0] if number else [0] * 3 for number in range(4)},
    }
    options = {"hash_cols": dict.fromkeys(columns, 1000), "pad_to": {"padded": 4}, "ragged_cols": ["ragged"]}
    folder = written(tmp_path / "rows", columns)
    batch = read(opened(folder, **options))
    a, empty, null = batch.word.tolist()
    assert null == 0 and 0 not in (a, empty, *batch.id0) and a != empty
    assert batch.id1.tolist() == [batch.id0[0], 0, batch.id0[0]]
    assert batch.padded.tolist() == [[a, 0, empty, 0], [0] * 4, [0] * 4]
    assert (batch.ragged.values.tolist(), batch.ragged.offsets.tolist()) == ([a, 0, empty, a], [0, 3, 3])
    assert batch.nested.tolist() == [[[a, empty], [0, 0]], [[0, 0]] * 2, [[empty, a], [a, a]]]
    assert read(opened(folder, on_null={"word": "drop"}, **options)).word.tolist() == [a, empty]
