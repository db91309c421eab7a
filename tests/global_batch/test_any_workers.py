"""With a global batch, each step has the same rows and gives the same weights on any number of workers."""

import importlib.util
import re
import shutil

import numpy as np
import pytest

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from tests.contract.frameworks import FRAMEWORKS, LR, Torch, numpy_sgd, regression_rows, write_rows
from tests.contract.with_text import Text
from tests.global_batch import parts
from tests.global_batch.parts import OwnLoop, PlainLightning
from tests.launch.jobs import InDriver
from tests.recovery.loaders import preempted_after, take_steps
from tests.stored.make import FILES, INTERRUPTED

ROWS, RATE, STEPS = 930, 0.002, 20
COUNTS = (1, 2, 3, 7)
# A window holds under a seventh of the rows, and the steps run on into a second pass.
LARGE = {"global_batch_size": 60, "shuffle_buffer_size": 120, "train_steps_per_epoch": STEPS}
LOOPS = [*FRAMEWORKS, OwnLoop()]


def each_of(loops):
    return pytest.mark.parametrize("loop", loops, ids=lambda each: each.name)


def fit(loop, path, workers, *, batch_size=None, **params):
    estimator = loop.estimator(backend=LocalBackend(workers) if workers else InDriver(), **params)
    estimator.setBatchSize(batch_size) if batch_size else estimator.clear(estimator.batch_size)
    return estimator.fit_on_parquet(train_path=path)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    x, y = regression_rows(ROWS)
    weight = np.random.default_rng(1).uniform(0, 2, ROWS).astype(np.float32)
    groups = [[100, 37, 90], [3, 200], [50] * 10]
    return x, y, weight, write_rows(tmp_path_factory.mktemp("table"), groups, x=x, y=y, weight=weight)


def same_steps(fit_on, notes):
    """Fit on each count, check that the steps' rows agree, and return them with the models."""
    models, steps = [], []
    for workers in COUNTS:
        models.append(fit_on(workers, data_loader_class=preempted_after(None, notes)))
        steps.append([sorted(rows) for rows in take_steps(notes)[:STEPS]])
    assert steps == steps[:1] * len(COUNTS)
    assert [len(rows) for rows in steps[0]] == [60] * STEPS
    assert set(np.ravel(steps[0][:16])) == set(range(ROWS))
    assert set(np.bincount(np.ravel(steps[0]))) == {1, 2}
    return steps[0], models


@pytest.mark.release
@pytest.mark.engine
@pytest.mark.timeout(900)
@each_of(LOOPS)
def test_1_2_3_and_7_workers_see_the_same_rows_and_reach_the_weights_of_one_process(loop, table, tmp_path):
    x, y, _, path = table
    steps, models = same_steps(lambda n, **more: fit(loop, path, n, lr=RATE, **LARGE, **more), tmp_path)
    if loop.name != "train_fn":  # Shares of 9 and 8 rows, in two pieces each and with our own loader.
        models.append(fit(loop, path, 7, lr=RATE, batch_size=8, **LARGE))
    for model in models:
        np.testing.assert_allclose(loop.weights(model.getModel()), numpy_sgd(steps, x, y, RATE), 0, 1e-6)


@pytest.mark.release
@pytest.mark.timeout(900)
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs the huggingface extra")
def test_a_text_model_reaches_the_weights_of_one_process_on_1_2_3_and_7_workers(table, tmp_path):
    import torch
    import transformers

    from tests.contract.with_text import as_words
    from tests.huggingface import tiny

    x, y, _, path = table
    # The model has its head already, so that the loop below starts from the same weights.
    folder, rate = tiny.bert(tmp_path / "bert"), 1e-4
    network = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).train()
    network.save_pretrained(folder)
    given = {"model": folder, "learning_rate": rate, "group_by_length": None, **LARGE}
    steps, models = same_steps(lambda n, **more: fit(Text(), path, n, **given, **more), tmp_path)
    models.append(fit(Text(), path, 3, batch_size=7, **given))

    tokenizer, weights = transformers.AutoTokenizer.from_pretrained(folder), list(network.parameters())
    groups = [
        {"params": [each for each in weights if each.ndim > 1], "weight_decay": 0.01},
        {"params": [each for each in weights if each.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, rate)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, STEPS // 10, STEPS)
    for rows in steps:
        tokens = tokenizer(as_words({"x": x[rows]})["text"], return_tensors="pt")
        network(**tokens, labels=torch.from_numpy(y[rows])).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    # Softmax cancels the keys' bias. Its gradient is only rounding, which Adam scales up to a step.
    expected = {name: each for name, each in network.state_dict().items() if not name.endswith("key.bias")}
    for model in models:
        found = model.getModel().state_dict()
        torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("workers", [0, pytest.param(3, marks=[pytest.mark.release, pytest.mark.engine])])
@pytest.mark.release_except("torch")
@each_of([*LOOPS, PlainLightning()])
def test_shares_that_are_empty_or_need_fewer_pieces_count_by_their_rows(loop, workers, table):
    x, y, weight, path = table
    is_own = loop.name == "train_fn"
    model = fit(
        loop,
        path,
        workers,
        global_batch_size=8,
        batch_size=None if is_own else 2,
        shuffle=False,
        train_steps_per_epoch=10,
        sample_weight_col="weight",
        batch_transformation_fn=parts.dropping,
    )
    steps = [list(filter(parts.is_kept, range(start, start + 8))) for start in range(0, 80, 8)]
    expected, loss = parts.weighted_sgd(steps, x, y, weight, LR, moves_without_rows=is_own)
    np.testing.assert_allclose(loop.weights(model.getModel()), expected, 0, 1e-6)
    assert parts.training_loss(model) == pytest.approx(loss, rel=1e-5)


@pytest.mark.release
@each_of([*LOOPS, PlainLightning()])
def test_more_workers_than_rows_in_a_step_and_a_short_last_step(loop, tmp_path):
    x, y = regression_rows(11)
    params = {"global_batch_size": 2, "shuffle": False, "loader_num_epochs": 1, "train_steps_per_epoch": 6}
    model = fit(loop, write_rows(tmp_path, x=x, y=y), 3, **params)
    steps = [list(range(11))[start : start + 2] for start in range(0, 11, 2)]
    expected, loss = parts.weighted_sgd(steps, x, y, np.ones(11), LR)
    np.testing.assert_allclose(loop.weights(model.getModel()), expected, 0, 1e-6)
    assert parts.training_loss(model) == pytest.approx(loss, rel=1e-5)


@pytest.mark.release
@each_of([Torch(), FRAMEWORKS[1], PlainLightning()])
def test_a_sharded_network_runs_unequal_and_empty_shares_in_pieces(loop, table):
    x, y, _, path = table
    params = {"shuffle": False, "train_steps_per_epoch": 10, "batch_transformation_fn": parts.dropping}
    model = fit(loop, path, 3, global_batch_size=8, batch_size=2, sharding="full", **params)
    steps = [list(filter(parts.is_kept, range(start, start + 8))) for start in range(0, 80, 8)]
    np.testing.assert_allclose(loop.weights(model.getModel()), numpy_sgd(filter(None, steps), x, y), 0, 1e-6)


@pytest.mark.release
@pytest.mark.timeout(600)
@each_of([*LOOPS, PlainLightning()])
def test_a_run_that_goes_from_3_workers_to_2_and_to_1_equals_an_undisturbed_one(loop, table, store, tmp_path):
    *_, path = table
    given = {"lr": RATE, "checkpoint_every_n_steps": 2, **LARGE}
    whole = fit(loop, path, 0, **given)
    given |= {"store": store, "run_id": "resized"}
    for workers in (3, 2):
        with pytest.raises(WorkerError, match="preempted"):
            fit(loop, path, workers, data_loader_class=preempted_after(7), **given)
    model = fit(loop, path, 0, data_loader_class=preempted_after(None, tmp_path), **given)
    assert len(take_steps(tmp_path)) < STEPS // 2
    np.testing.assert_allclose(loop.weights(model.getModel()), loop.weights(whole.getModel()), 0, 1e-6)
    assert parts.training_loss(model) == pytest.approx(parts.training_loss(whole), rel=1e-5)


@pytest.mark.release
def test_a_frame_of_many_partitions_gives_the_same_model_on_chosen_and_default_workers(
    spark, tmp_path, capfd
):
    from horovod_spark_ext.common.store import Store

    x, y = regression_rows(200)
    rows = spark.sparkContext.parallelize(list(zip(x.tolist(), y.tolist(), strict=True)), 25)
    frame = spark.createDataFrame(rows, "x array<float>, y float")
    choices = [{"num_proc": None, "batch_size": 33}, {"global_batch_size": 33, "batch_size": 10}]
    weights = []
    for number, choice in enumerate(choices):
        estimator = Torch().estimator(store=Store.create(str(tmp_path / str(number))), verbose=1, **choice)
        weights.append(Torch().weights(estimator.fit(frame).getModel()))
    np.testing.assert_allclose(*weights, 0, 1e-6)
    assert re.findall(r"Training on .*", capfd.readouterr().out) == [
        "Training on 2 workers with a batch of 33 rows (16 or 17 each) and a learning rate of 0.02.",
        "Training on 1 worker with a batch of 33 rows (at most 10 at once) and a learning rate of 0.02.",
    ]


def test_another_global_batch_goes_on_with_the_rest_of_the_pass(table, store, tmp_path):
    *_, path = table
    given = {"store": store, "run_id": "grown", "lr": RATE, "shuffle_buffer_size": 120}
    seen = []
    for rows, steps in ((30, 7), (90, 8)):
        loader = preempted_after(None, tmp_path)
        fit(
            Torch(),
            path,
            0,
            global_batch_size=rows,
            train_steps_per_epoch=steps,
            data_loader_class=loader,
            **given,
        )
        seen += [row for step in take_steps(tmp_path)[:steps] for row in step]
    assert sorted(seen) == list(range(ROWS))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"scale_lr": True}, "scale_lr=True cannot be applied with global_batch_size"),
        ({"reader_engine": "petastorm"}, "global_batch_size needs the built-in reader: Petastorm"),
    ],
)
def test_settings_that_would_make_the_workers_matter_are_refused(table, params, message):
    with pytest.raises(ValueError, match=message):
        fit(Torch(), table[-1], 0, global_batch_size=8, **params)


def test_a_train_fn_gets_the_whole_share_and_is_told_so(table):
    x, y, _, path = table
    with pytest.warns(UserWarning, match="batch_size=2 has no effect on training: train_fn gets .* 8 rows"):
        model = fit(
            OwnLoop(), path, 0, global_batch_size=8, batch_size=2, shuffle=False, train_steps_per_epoch=2
        )
    expected = numpy_sgd(np.arange(16).reshape(2, 8), x, y)
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, 0, 1e-6)


@pytest.mark.release
def test_a_run_of_the_last_release_keeps_its_order_of_rows(spark, store):
    shutil.copytree(FILES / "runs-6", store.get_localized_path(store.get_runs_path()))
    whole = Torch().estimator(**INTERRUPTED).fit_on_parquet(train_path=str(FILES / "rows"))
    estimator = Torch().estimator(num_proc=None, store=store, run_id="torch", **INTERRUPTED)
    model = estimator.fit_on_parquet(train_path=str(FILES / "rows"))
    np.testing.assert_allclose(*(Torch().weights(each.getModel()) for each in (model, whole)), 0, 1e-6)
