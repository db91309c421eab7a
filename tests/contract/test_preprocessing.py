"""`categorical_cols`, `continuous_cols` and `hash_cols` through the estimators, against NumPy and Spark."""

import datetime
import pickle
import uuid
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions

from data_loaders import BatchReader, ColumnOptions, Preprocessing, Transformation, open_dataset
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.util import delete_cached_datasets, prepare_data
from horovod_spark_ext.staging import statistics, summaries
from tests.contract.frameworks import Torch, numpy_sgd

ROWS = 240
CATEGORICAL, CONTINUOUS = ["city", "shop"], ["price", "day"]


def table(seed=0):
    """The last 40 rows are for validation, and have a city and prices that no training row has."""
    rng, is_val = np.random.default_rng(seed), np.arange(ROWS) >= 200
    rows = pd.DataFrame(
        {
            "city": np.where(is_val, "Bern", rng.choice(["Oslo", "Lima", "Kyiv", None], ROWS)),
            "shop": rng.integers(0, 5, ROWS) * 2**33,
            "price": 1e12 + rng.normal(size=ROWS) + 50 * is_val,
            "day": [
                datetime.date(2024, 1, 1) + datetime.timedelta(int(n)) for n in rng.integers(0, 99, ROWS)
            ],
            "user": [f"user {number}" for number in rng.integers(0, 50, ROWS)],
            "y": rng.normal(size=ROWS),
            "is_val": is_val,
        }
    )
    rows.loc[0, "city"], rows.loc[[1, 220], "price"] = "Rare", np.nan
    return rows


def numbers(rows):
    days = [np.nan if day is None else day.toordinal() - 719_163 for day in rows.day]
    return np.c_[rows.price.astype(float), days]


def features(rows, training):
    """Both features side by side, as NumPy makes them."""
    columns = []
    for name in CATEGORICAL:
        values, counts = np.unique(training[name].dropna(), return_counts=True)
        places = {value: place for place, value in enumerate(values[counts > 1], 1)}
        columns.append([places.get(value, 0) for value in rows[name]])
    known, given = numbers(training) - [1e12, 0], numbers(rows) - [1e12, 0]
    return np.c_[np.transpose(columns), np.nan_to_num((given - np.nanmean(known, 0)) / np.nanstd(known, 0))]


WEIGHTS = np.array([1.0, 10.0, 0.5, -0.25], np.float32)


def estimator(framework=None, **params):
    """Its network is `features @ WEIGHTS`, and learns nothing."""
    framework = framework or Torch()
    if framework.name == "keras":
        import keras

        inputs = keras.Input((2,), dtype="int64", name="categorical"), keras.Input((2,), name="continuous")
        joined = keras.layers.Concatenate()([keras.ops.cast(inputs[0], "float32"), inputs[1]])
        network = keras.Model(list(inputs), keras.layers.Dense(1, use_bias=False)(joined))
        network.set_weights([WEIGHTS[:, None]])
        parts = {"model": network, "optimizer": keras.optimizers.SGD(0.0)}
    else:
        import torch

        from tests.contract.joined import Joined, LightningJoined

        network = (LightningJoined if framework.name == "lightning" else Joined)(WEIGHTS)
        parts = {"model": network}
        if framework.name == "torch":
            parts["optimizer"] = torch.optim.SGD(network.parameters(), 0.0)
    columns = {"feature_cols": None, "categorical_cols": CATEGORICAL, "continuous_cols": CONTINUOUS}
    return framework.estimator(**parts | columns | {"validation": "is_val", "batch_size": 50} | params)


def assert_learnt_from(model, training):
    learnt, known = model.getPreprocessing(), numbers(training) - [1e12, 0]
    assert learnt.vocabularies == {"city": ["Kyiv", "Lima", "Oslo"], "shop": [n * 2**33 for n in range(5)]}
    np.testing.assert_allclose(
        [*learnt.means.values()], np.nanmean(known, 0) + np.array([1e12, 0]), rtol=1e-15
    )
    np.testing.assert_allclose([*learnt.stds.values()], np.nanstd(known, 0), rtol=1e-12)


@contextmanager
def jobs_of(spark):
    jobs, group = [], uuid.uuid4().hex
    spark.sparkContext.setJobGroup(group, "")
    try:
        yield jobs
        jobs += spark.sparkContext.statusTracker().getJobIdsForGroup(group)
    finally:
        spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)


def stored(tmp_path, rows, name="rows"):
    rows.to_parquet(path := str(tmp_path / f"{name}.parquet"), row_group_size=30)
    return path


@pytest.mark.spark_version
@pytest.mark.release_except("torch")
def test_a_model_trains_scores_and_evaluates_on_what_the_training_rows_gave(
    framework, spark, store, tmp_path
):
    rows = table()
    training, held = rows[~rows.is_val], rows[rows.is_val]
    model = estimator(framework, store=store).fit(spark.read.parquet(stored(tmp_path, rows)))
    assert_learnt_from(model, training)
    for name, part in (("loss", training), ("val_loss", held)):
        expected = np.mean((features(part, training) @ WEIGHTS - part.y) ** 2)
        assert model.getEpochMetrics()[0][name] == pytest.approx(expected, rel=1e-4)

    model.save(str(tmp_path / "model"))
    loaded = type(model).load(str(tmp_path / "model"))
    assert loaded.getPreprocessing() == model.getPreprocessing()
    # The shop is now an int, and the day has no type at all.
    new = [
        ("Oslo", 0, 1e12 + 1, 1.0),
        ("Paris", 3, None, 2.0),
        (None, None, 1e12, 3.0),
        ("Rare", 0, 1e12, 0.0),
    ]
    df = spark.createDataFrame(new, "city string, shop int, price double, y double")
    df = df.withColumn("day", functions.lit(None))
    expected = features(df.toPandas(), training) @ WEIGHTS
    scores = [row[0] for row in loaded.transform(df).select("y__output").collect()]
    np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-4)
    loss = np.mean((expected - [row[-1] for row in new]) ** 2)
    assert model.evaluate(df)["loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.release
def test_statistics_follow_neither_the_partitioning_nor_the_validation_rows(spark, store, monkeypatch):
    monkeypatch.setattr(statistics, "in_this_process", None)  # Staging's tasks leave nothing to read again.
    rows, learnt = table(), []
    for partitions in (1, 3, 8):
        rows.loc[rows.is_val, ["shop", "price"]] = partitions
        model = estimator(store=store).fit(spark.createDataFrame(rows).repartition(partitions))
        learnt.append(model.getPreprocessing())
    assert learnt[0] == learnt[1] == learnt[2]
    assert_learnt_from(model, rows[~rows.is_val])


@pytest.mark.release
def test_learning_takes_no_job_of_its_own_and_a_cache_hit_takes_none(spark, store, tmp_path, monkeypatch):
    df = spark.read.parquet(stored(tmp_path, table()))
    monkeypatch.setattr(statistics, "_DRIVER_VALUES", 0)
    monkeypatch.setattr(statistics, "_TASK_VALUES", 300)
    counts, models = [], []
    for params in ({}, {}, {"min_category_count": 1}, {"min_category_count": 1}, {"max_categories": 2}):
        with jobs_of(spark) as jobs:
            models.append(estimator(store=store, validation=0.25, **params).fit(df))
        counts.append(len(jobs))
    assert counts == [1, 0, 1, 0, 1]  # Other settings read the staged files, and not the frame.
    [train] = (tmp_path / "store").rglob("train")
    rows = pd.read_parquet(train)
    assert len(rows) == pytest.approx(180, abs=2)
    for model in models:
        assert model.getPreprocessing().means["day"] == pytest.approx(numbers(rows)[:, 1].mean(), rel=1e-14)
    assert models[2].getPreprocessing().vocabularies["city"] == sorted(rows.city.dropna().unique())
    assert [len(each) for each in models[4].getPreprocessing().vocabularies.values()] == [2, 2]
    with jobs_of(spark) as jobs:  # A continued run asks the cache for no other statistics.
        for _ in range(2):
            estimator(store=store, validation=0.25, run_id="run").fit(df)
    assert not jobs
    delete_cached_datasets(store)
    assert not list((tmp_path / "store").rglob("*.arrow"))


@pytest.mark.release
def test_a_long_tail_of_ids_gets_the_most_frequent_whatever_the_partitioning(spark, store, tmp_path):
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.r_[np.arange(10**6, 10**6 + 600_000), rng.zipf(1.2, 400_000) % 10**6])
    rows = pd.DataFrame({"city": ids.astype(str), "shop": ids, "price": 0.0, "day": 0, "y": 0.0})
    rows.to_parquet(tmp_path / "ids.parquet", row_group_size=100_000)
    values, counts = np.unique(ids, return_counts=True)
    expected = sorted(values[np.argsort(-counts, kind="stable")[:1000]].tolist())
    assert np.sort(counts)[-1000] > 4
    fitting = estimator(
        store=store, validation=None, max_categories=1000, train_steps_per_epoch=1, shuffle=False
    )
    df = spark.read.parquet(str(tmp_path / "ids.parquet"))
    models = [fitting.fit(df.coalesce(1)), fitting.fit(df.repartition(3))]
    models.append(fitting.fit_on_parquet(train_path=tmp_path / "ids.parquet"))
    assert models[0].getPreprocessing() == models[1].getPreprocessing() == models[2].getPreprocessing()
    assert models[0].getPreprocessing().vocabularies["shop"] == expected
    assert not any(map(summaries._TASK_FILE.fullmatch, (each.name for each in tmp_path.rglob("*"))))


def test_a_continued_run_keeps_its_own_statistics_on_new_rows(store, tmp_path):
    rows, later = table(), table(1).assign(city="Rome")
    later["price"] += 7
    first = estimator(store=store, run_id="run").fit_on_parquet(train_path=stored(tmp_path, rows))
    assert_learnt_from(first, rows[~rows.is_val])
    path = stored(tmp_path, later, "later")
    second = estimator(store=store, run_id="run").fit_on_parquet(train_path=path)
    assert second.getPreprocessing() == first.getPreprocessing()
    errors = features(later, rows[~rows.is_val]) @ WEIGHTS - later.y
    assert second.getEpochMetrics()[-1]["val_loss"] == pytest.approx(np.mean(errors[200:] ** 2), rel=1e-4)
    for change in ({"categorical_cols": CATEGORICAL[::-1]}, {"max_categories": 3}):
        with pytest.raises(ValueError, match="holds the checkpoint of another network"):
            estimator(store=store, run_id="run", **change).fit_on_parquet(train_path=path)
    with pytest.raises(ValueError, match=r"'shop' holds .*string, but it held integer values"):
        estimator(store=store, run_id="run").fit_on_parquet(
            train_path=stored(tmp_path, later.assign(shop="a"))
        )


@pytest.mark.release
def test_a_saved_estimator_keeps_the_statistics_of_its_trained_network(framework, tmp_path):
    rows, later = table(), table(1).assign(city="Rome")
    first = estimator(framework).fit_on_parquet(train_path=stored(tmp_path, rows))
    network = first.getModel()
    further = estimator(framework, model=network)
    if framework.name == "torch":
        further.setOptimizer(first.getOptimizer())
    further.save(tmp_path / "saved")
    loaded = type(further).load(tmp_path / "saved").setBackend(further.getBackend())
    second = loaded.fit_on_parquet(train_path=stored(tmp_path, later, "later"))
    assert_learnt_from(second, rows[~rows.is_val])


def test_the_features_follow_feature_cols_whose_columns_stay_as_they_are(tmp_path):
    import torch

    def train(ctx):
        network = ctx.prepare(torch.nn.Linear(2, 1))
        ctx.track(network=network)
        for _ in ctx.epochs():
            batches = [{name: each.numpy() for name, each in batch.items()} for batch in ctx.train_batches()]
        (tmp_path / "seen").write_bytes(pickle.dumps((ctx.columns.features, batches[0])))
        return network

    rows = table()
    params = dict.fromkeys(["model", "optimizer", "loss", "validation"]) | {
        "train_fn": train,
        "shuffle": False,
    }
    params |= {"feature_cols": ["user", "shop"], "hash_cols": {"user": 10**7}, "sample_weight_col": "day"}
    estimator(**params).fit_on_parquet(train_path=stored(tmp_path, rows))
    specs, batch = pickle.loads((tmp_path / "seen").read_bytes())
    assert list(specs) == ["user", "shop", "categorical", "continuous"]
    assert (specs["user"].hash_size, specs["user"].dtype) == (10**7, torch.int64)
    assert (specs["categorical"].source_cols, specs["categorical"].vocabulary_sizes) == (("city",), (5,))
    assert (specs["continuous"].shape, specs["continuous"].dtype) == ((2,), torch.float32)
    assert batch.keys() == {*specs, "day", "y"}
    assert batch["shop"].tolist() == rows.shop[:50].tolist()
    assert batch["day"].tolist() == numbers(rows[:50])[:, 1].tolist()
    assert pd.factorize(batch["user"])[0].tolist() == pd.factorize(rows.user[:50])[0].tolist()
    expected = features(rows[:50], rows)[:, [0, 2, 3]]
    np.testing.assert_allclose(np.c_[batch["categorical"], batch["continuous"]], expected, atol=2e-4)


@pytest.mark.release
def test_a_transformation_gets_the_features_and_the_encoded_columns_among_source_cols(tmp_path):
    def prepare(batch):
        assert batch.keys() - {"y"} == {"categorical", "continuous", "shop"}
        return batch | {"continuous": batch["continuous"] + batch["shop"][:, None] / np.float32(2**33)}

    rows = table()
    fitting = estimator(
        source_cols=["shop", "y"], batch_transformation_fn=prepare, reader_pool_type="process"
    )
    model = fitting.fit_on_parquet(train_path=stored(tmp_path, rows))
    expected = features(rows, rows[~rows.is_val]) @ WEIGHTS + rows.shop / 2**33 * WEIGHTS[2:].sum()
    loss = np.mean((expected - rows.y)[200:] ** 2)
    assert model.getEpochMetrics()[0]["val_loss"] == pytest.approx(loss, rel=1e-4)
    np.testing.assert_allclose(model.predict(rows.drop(columns="y"))["y__output"], expected, atol=1e-3)


@pytest.mark.release
def test_a_table_is_learnt_from_as_its_log_and_the_filters_give_it(tmp_path):
    deltalake, rows = pytest.importorskip("deltalake"), table()
    deltalake.write_deltalake(tmp_path / "delta", table(1).assign(city="Rome"), partition_by=["shop"])
    deltalake.write_deltalake(tmp_path / "delta", rows, partition_by=["shop"], mode="overwrite")
    fitting = estimator(validation=None)
    model = fitting.fit_on_parquet(train_path=tmp_path / "delta", filters=[("is_val", "=", False)])
    assert_learnt_from(model, rows[~rows.is_val])


@pytest.mark.release
def test_a_continued_run_notices_rows_that_a_fraction_has_moved(store, tmp_path):
    path = stored(tmp_path, table())
    estimator(store=store, run_id="run", validation=0.3).fit_on_parquet(train_path=path)
    with pytest.raises(ValueError, match="has trained on rows that validation"):
        estimator(store=store, run_id="run", validation=0.3, random_seed=1).fit_on_parquet(train_path=path)


@pytest.mark.release
def test_fields_of_a_struct_and_columns_with_no_value_are_encoded(spark, store):
    rows = table()
    df = spark.createDataFrame(rows).selectExpr(
        "struct(city, price) as ctx", "day", "y", "is_val", "null as shop"
    )
    columns = {"categorical_cols": ["ctx.city", "shop"], "continuous_cols": ["ctx.price", "day"]}
    with pytest.warns(UserWarning, match=r"categorical columns \['shop'\] is null or rare"):
        model = estimator(store=store, **columns).fit(df)
    rows["shop"] = None
    scores = [row[0] for row in model.transform(df).select("y__output").collect()]
    np.testing.assert_allclose(scores, features(rows, rows[~rows.is_val]) @ WEIGHTS, atol=1e-3)


@pytest.mark.release
def test_a_reader_applies_what_was_learnt_from_its_training_rows(tmp_path):
    options = ColumnOptions(categorical_cols=["city"], continuous_cols=["price"], hash_cols={"user": 1000})
    dataset = open_dataset(stored(tmp_path, table()[1:200]), columns=["user", "y"], options=options)
    learnt = Preprocessing.learn(train := dataset.split(0.1, seed=0)[0])
    assert learnt.vocabularies["city"] == ["Kyiv", "Lima", "Oslo"]
    assert (learnt.means["price"] - 1e12, learnt.stds["price"]) == pytest.approx((0, 1), abs=0.2)
    with BatchReader(train, batch_size=32, transformation=Transformation(before=[learnt])) as reader:
        assert next(reader)._fields == ("user", "y", "categorical", "continuous")


@pytest.mark.release
def test_parquet_is_filled_with_stored_values_before_it_is_encoded(tmp_path):
    rows, fills = table(), {"city": "none", "shop": -1, "price": 1e12 + 0.5}
    rows["shop"] = rows.shop.astype("Int64").mask(rows.index % 9 == 0)
    model = estimator(on_null=fills).fit_on_parquet(train_path=stored(tmp_path, rows))
    full = rows.fillna(fills).astype({"shop": "int64"})
    expected = features(full, full[~full.is_val]) @ WEIGHTS
    np.testing.assert_allclose(model.predict(rows).y__output, expected, atol=1e-3)
    errors = (expected - rows.y)[rows.is_val]
    assert model.getEpochMetrics()[0]["val_loss"] == pytest.approx(np.mean(errors**2), rel=1e-4)
    with pytest.raises(ValueError, match="continuous_cols names the column 'price'"):
        model.predict(rows.drop(columns="price"))


@pytest.mark.release
@pytest.mark.parametrize("fit_has_nan", [False, True])
def test_a_nan_in_a_filled_column_scores_alike_in_pandas_and_arrow(tmp_path, fit_has_nan):
    rows, fill = table(), 1e12 + 3
    full = rows.fillna({"price": fill})
    with_nan = pa.table(rows).drop_columns("price").append_column("price", [rows.price.to_numpy()])
    pq.write_table(with_nan if fit_has_nan else pa.table(rows), path := str(tmp_path / "rows.parquet"))
    model = estimator(on_null={"price": fill}).fit_on_parquet(train_path=path)
    seen = rows if fit_has_nan else full
    for given in (rows, with_nan):
        scores = model.predict(given)["y__output"].to_numpy()
        np.testing.assert_allclose(scores, features(seen, seen[~seen.is_val]) @ WEIGHTS, atol=1e-3)


@pytest.mark.release
def test_a_validation_frame_is_encoded_and_not_learnt_from(spark, store):
    rows = table()
    training, held = rows[~rows.is_val], rows[rows.is_val]
    model = estimator(store=store, validation=spark.createDataFrame(held)).fit(
        spark.createDataFrame(training)
    )
    assert_learnt_from(model, training)
    expected = np.mean((features(held, training) @ WEIGHTS - held.y) ** 2)
    assert model.getEpochMetrics()[0]["val_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"continuous_cols": ["price", "y"]}, "continuous_cols names the label 'y'"),
        ({"continuous_cols": ["city"]}, "'city', which holds text"),
        ({"feature_cols": ["categorical"]}, "follows feature_cols by itself"),
        ({"hash_cols": {"user": 9}}, "add it to the features"),
        ({"reader_engine": "petastorm"}, "categorical_cols is applied by the native reader"),
        ({"column_dtypes": {"price": "float32"}}, "is encoded"),
        ({"hash_cols": {"y": 9}, "task": "regression"}, "would predict hashes"),
    ],
    ids=["label", "text", "name", "unread", "petastorm", "dtype", "hashed label"],
)
def test_what_cannot_be_encoded_is_refused(tmp_path, params, message):
    with pytest.raises(ValueError, match=message):
        estimator(**params).fit_on_parquet(train_path=stored(tmp_path, table()))


@pytest.mark.release
def test_hashes_equal_sparks_xxhash64(spark, tmp_path):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("ab é字"), length)) for length in [*range(100), 5000]]
    rows = pd.DataFrame({"text": texts, "id": rng.integers(-(2**63), 2**63, len(texts))})
    path, size = stored(tmp_path, rows), 10_000_000
    dataset = open_dataset(path, options=ColumnOptions(hash_cols=dict.fromkeys(rows, size)))
    with BatchReader(dataset, batch_size=len(rows), shuffle=False) as reader:
        batch = next(reader)
    expected = spark.read.parquet(path).selectExpr(
        *(f"1 + pmod(xxhash64({name}), {size - 1})" for name in rows)
    )
    assert np.transpose(batch).tolist() == [list(row) for row in expected.collect()]


@pytest.mark.release
def test_a_model_hashes_padded_histories_alike_in_training_and_scoring(framework, spark, store):
    lists = [["a", None], None, [], ["", "b", "a"]] * 4
    df = spark.createDataFrame([(each, 0.0) for each in lists], "x array<string>, y double")
    hashes = "transform(coalesce(x, array()), v -> if(v is null, 0, 1 + pmod(xxhash64(v), 19)))"
    padded = np.array([[*row[0], 0, 0, 0][:3] for row in df.selectExpr(hashes).collect()])
    params = {"store": store, "hash_cols": {"x": 20}, "pad_to": {"x": 3}, "column_dtypes": {"x": "float32"}}
    fitting = framework.estimator(lr=1e-4, shuffle=False, **params)
    model = fitting.fit(df.withColumn("y", functions.lit(1.0)).coalesce(1))
    weights = framework.weights(model.getModel())
    expected = numpy_sgd(np.arange(16).reshape(4, 4), padded, np.ones(16), lr=1e-4)
    np.testing.assert_allclose(weights, expected, rtol=1e-4)
    scores = [row[0] for row in model.transform(df).select("y__output").collect()]
    np.testing.assert_allclose(scores, padded @ weights[:3] + weights[3], rtol=1e-4)
    numbers = spark.createDataFrame([([1], 0.0)], "x array<int>, y double")
    for use in (model.transform, model.evaluate):
        with pytest.raises(ValueError, match="trained on hashes of text values"):
            use(numbers)


@pytest.mark.release
def test_prepare_data_stages_the_nulls_that_a_fit_encodes(spark, store):
    rows = table()
    df = spark.createDataFrame(rows)
    encoded = {"categorical_cols": CATEGORICAL, "continuous_cols": CONTINUOUS}
    with prepare_data(1, store, df, ["y"], [], validation="is_val", **encoded):
        assert_learnt_from(estimator(store=store).fit_on_parquet(), rows[~rows.is_val])
    df = spark.createDataFrame([([1], 0.0)], "x array<int>, y double")
    with prepare_data(1, store, df, ["y"], ["x"], pad_to={"x": 3}), pytest.raises(ValueError, match="padded"):
        Torch().estimator(store=store, hash_cols={"x": 9}, pad_to={"x": 3}).fit_on_parquet()


@pytest.mark.release
@pytest.mark.parametrize("workers", [3, 8])
def test_every_worker_encodes_alike(tmp_path, workers):
    rows = table()
    backend = LocalBackend(workers)
    model = estimator(backend=backend, batch_size=8).fit_on_parquet(train_path=stored(tmp_path, rows))
    errors = features(rows, rows[~rows.is_val]) @ WEIGHTS - rows.y
    assert model.getEpochMetrics()[0]["val_loss"] == pytest.approx(np.mean(errors[200:] ** 2), rel=1e-4)
