"""A task's default loss, its classes and their weights, against the same descent in NumPy."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn import metrics
from sklearn.utils.class_weight import compute_sample_weight
from torch import nn

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.torch import TorchEstimator
from tests.contract.frameworks import Lightning, Torch, write_rows
from tests.tasks.modules import Classifier
from tests.tasks.networks import LR, descend, estimator, probabilities, rows, torch_network

NAMES = np.array(["cat", "dog", "ému"])
REFUSED = (ValueError, WorkerError)
release = pytest.mark.release


def learnt(framework, model, width):
    """The weights in the shape that `descend` gives."""
    weights = framework.weights(model.getModel())
    kernel = (
        weights[:-width].reshape(2, width) if framework.name == "keras" else weights[:-width].reshape(-1, 2).T
    )
    return np.r_[kernel, weights[None, -width:]]


@pytest.mark.release_except("torch")
@pytest.mark.parametrize(
    ("classes", "width", "activation"),
    [(2, 1, None), (2, 1, "sigmoid"), (2, 2, None), (3, 3, None), (3, 3, "softmax"), (3, 3, "log_softmax")],
)
def test_the_default_loss_is_one_cross_entropy_whatever_the_last_activation(
    framework, tmp_path, classes, width, activation
):
    (x, y), (val_x, val_y) = rows(classes), rows(classes, 50, seed=1)
    model = estimator(
        framework, width, activation, epochs=3, metrics=["accuracy", "auc", "f1"]
    ).fit_on_parquet(
        train_path=write_rows(tmp_path / "train", x=x, y=NAMES[y]),
        val_path=write_rows(tmp_path / "val", x=val_x, y=NAMES[val_y]),
    )
    weights = descend(x, np.eye(classes)[y], width, 3)
    assert model.getClasses() == list(NAMES[:classes])
    np.testing.assert_allclose(learnt(framework, model, width), weights, atol=1e-5)
    scores, last = probabilities(weights, val_x), model.getEpochMetrics()[-1]
    guesses, average = scores.argmax(1), "binary" if classes == 2 else "macro"
    assert last["val_loss"] == pytest.approx(metrics.log_loss(val_y, scores), abs=1e-5)
    assert last["val_accuracy"] == pytest.approx(metrics.accuracy_score(val_y, guesses))
    assert last["val_f1"] == pytest.approx(metrics.f1_score(val_y, guesses, average=average))
    auc = metrics.roc_auc_score(val_y, scores[:, 1] if classes == 2 else scores, multi_class="ovr")
    assert last["val_auc"] == pytest.approx(auc, abs=5e-3 if framework.name == "keras" else 1e-6)


@pytest.mark.release_except("torch")
@pytest.mark.parametrize("class_weight", ["balanced", {"dog": 3, "ému": 0.5}], ids=["balanced", "dict"])
def test_class_weights_multiply_the_training_rows_weights_and_leave_validation_alone(
    framework, tmp_path, class_weight
):
    (x, y), (val_x, val_y) = rows(3), rows(2, 9, seed=1)
    given = np.linspace(0.5, 2, 24) if class_weight == "balanced" else np.ones(24)
    params = {"sample_weight_col": "w"} if class_weight == "balanced" else {}
    model = estimator(framework, 3, epochs=2, class_weight=class_weight, **params).fit_on_parquet(
        train_path=write_rows(tmp_path / "train", x=x, y=NAMES[y], w=given),
        val_path=write_rows(tmp_path / "val", x=val_x, y=NAMES[val_y], w=np.ones(9)),
    )
    weights = descend(x, np.eye(3)[y], 3, 2, given * compute_sample_weight(class_weight, NAMES[y]))
    np.testing.assert_allclose(learnt(framework, model, 3), weights, atol=1e-5)
    unweighted = metrics.log_loss(val_y, probabilities(weights, val_x), labels=[0, 1, 2])
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(unweighted, abs=1e-5)


@release
@pytest.mark.parametrize("workers", [3, 8])
def test_several_workers_learn_the_weighted_classifier_of_one(tmp_path, workers):
    x, y = rows(3)
    fit = estimator(Torch(), 3, "softmax", epochs=2, class_weight="balanced", backend=LocalBackend(workers))
    fit.setParams(batch_size=24 // workers, scale_lr=False)
    model = fit.fit_on_parquet(train_path=write_rows(tmp_path, x=x, y=NAMES[y]))
    weights = descend(x, np.eye(3)[y], 3, 2, compute_sample_weight("balanced", y))
    np.testing.assert_allclose(learnt(Torch(), model, 3), weights, atol=1e-5)


@release
def test_two_workers_give_the_metrics_and_weights_of_one(framework, tmp_path):
    x, y = rows(2)
    path = write_rows(tmp_path, x=x, y=NAMES[y])
    fit = estimator(framework, 2, class_weight={"dog": 2}, metrics=["auc", "f1"], backend=LocalBackend(2))
    model = fit.setParams(batch_size=12, scale_lr=False).fit_on_parquet(train_path=path, val_path=path)
    weights = descend(x, np.eye(2)[y], 2, 1, 1 + y)
    np.testing.assert_allclose(learnt(framework, model, 2), weights, atol=1e-5)
    scores, [epoch] = probabilities(weights, x), model.getEpochMetrics()
    assert epoch["val_auc"] == pytest.approx(metrics.roc_auc_score(y, scores[:, 1]), abs=5e-3)
    assert epoch["val_f1"] == pytest.approx(metrics.f1_score(y, scores.argmax(1)))


@release
def test_a_sharded_network_that_ends_in_a_softmax_gets_no_second_one(tmp_path):
    x, y = rows(3)
    fit = estimator(
        Torch(), 3, "softmax", sharding="full", backend=LocalBackend(2), batch_size=12, scale_lr=False
    )
    model = fit.fit_on_parquet(train_path=write_rows(tmp_path, x=x, y=y))
    np.testing.assert_allclose(learnt(Torch(), model, 3), descend(x, np.eye(3)[y], 3, 1), atol=1e-5)


@pytest.mark.release_except("torch")
@pytest.mark.parametrize("activation", [None, "softmax"])
def test_a_loss_of_the_users_gets_the_labels_in_the_form_that_it_takes(framework, tmp_path, activation):
    if framework.name == "keras":
        import keras

        by_index = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        loss = "categorical_crossentropy" if activation else by_index
    else:
        loss = (lambda p, y: nn.functional.nll_loss(p.log(), y)) if activation else nn.CrossEntropyLoss()
    x, y = rows(3)
    fit = estimator(framework, 3, activation, loss=loss)
    model = fit.fit_on_parquet(train_path=write_rows(tmp_path, x=x, y=NAMES[y]))
    np.testing.assert_allclose(learnt(framework, model, 3), descend(x, np.eye(3)[y], 3, 1), atol=1e-5)


@pytest.mark.release_except("torch")
def test_class_weight_needs_no_task(framework, tmp_path):
    x, y = rows(2)
    loss = "binary_crossentropy" if framework.name == "keras" else nn.BCELoss()
    fit = estimator(framework, 1, "sigmoid", task=None, loss=loss, class_weight={1: 4})
    model = fit.fit_on_parquet(train_path=write_rows(tmp_path, x=x, y=y.astype(float)))
    np.testing.assert_allclose(
        learnt(framework, model, 1), descend(x, np.eye(2)[y], 1, 1, 1 + 3 * y), atol=1e-5
    )


@pytest.mark.release_except("torch")
@pytest.mark.parametrize(("classes", "width"), [(2, 1), (3, 3)])
def test_soft_labels_from_augment_fn_are_trained_on_and_weighted(framework, tmp_path, classes, width):
    def smoothed(batch, rng):
        return {**batch, "y": 0.7 * np.eye(classes, dtype="float32")[batch["y"]] + 0.3 / classes}

    x, y = rows(classes)
    path = write_rows(tmp_path, x=x, y=NAMES[y])
    fit = estimator(framework, width, augment_fn=smoothed, class_weight={"dog": 3}, metrics=["accuracy"])
    model = fit.setEpochs(2).fit_on_parquet(train_path=path, val_path=path)
    soft = smoothed({"y": y}, None)["y"]
    weights = descend(x, soft, width, 2, soft @ [1, 3, 1][:classes])
    np.testing.assert_allclose(learnt(framework, model, width), weights, atol=1e-5)
    first, last = model.getEpochMetrics()
    assert last["val_loss"] == pytest.approx(metrics.log_loss(y, probabilities(weights, x)), abs=1e-5)
    assert last["accuracy"] == pytest.approx(first["val_accuracy"])


@pytest.mark.parametrize(
    "values",
    [
        [False, True],
        [-1, 1],
        [3, 7, 10],
        [0.1, 1 / 3, 16777217.0],
        [datetime.date(1969, 1, 1), datetime.date(2024, 2, 29)],
        [b"\x00", b"\xff"],
    ],
    ids=["boolean", "signs", "integers", "doubles", "dates", "bytes"],
)
def test_classes_of_any_type_are_kept_exactly_and_are_class_weights_keys(tmp_path, values):
    x, y = rows(count := len(values))
    path = write_rows(tmp_path, x=x, y=[values[each] for each in y])
    model = estimator(Torch(), count, class_weight={values[1]: 2}).fit_on_parquet(train_path=path)
    assert repr(model.getClasses()) == repr(values)
    expected = descend(x, np.eye(count)[y], count, 1, 1 + (y == 1))
    np.testing.assert_allclose(learnt(Torch(), model, count), expected, atol=1e-5)


@release
@pytest.mark.parametrize("values", [[False, True], [-1, 1], [0.5, 2.0], ["0", "1"]], ids=str)
def test_class_weight_survives_the_json_in_which_spark_saves_a_tuners_grid(tmp_path, values):
    x, y = rows(2)
    path = write_rows(tmp_path, x=x, y=[values[each] for each in y])
    loaded = json.loads(json.dumps({values[1]: 2}))
    model = estimator(Torch(), 2, class_weight=loaded).fit_on_parquet(train_path=path)
    np.testing.assert_allclose(learnt(Torch(), model, 2), descend(x, np.eye(2)[y], 2, 1, 1 + y), atol=1e-5)


def test_classes_are_those_that_the_transformation_makes_of_training_and_validation_rows(tmp_path):
    def banded(batch):
        return {"x": batch["x"], "y": NAMES[(batch["delay"] // 10).astype(int)]}

    x, y = rows(2)
    fit = estimator(
        Torch(), 3, source_cols=["x", "delay"], batch_transformation_fn=banded, class_weight="balanced"
    )
    model = fit.fit_on_parquet(
        train_path=write_rows(tmp_path / "train", x=x, delay=10 * y + np.linspace(0, 9, 24)),
        val_path=write_rows(tmp_path / "val", x=x[:2], delay=[1.0, 25.0]),
    )
    assert model.getClasses() == list(NAMES)
    expected = descend(x, np.eye(3)[y], 3, 1, compute_sample_weight("balanced", y))
    np.testing.assert_allclose(learnt(Torch(), model, 3), expected, atol=1e-5)


@pytest.mark.parametrize(
    "classes",
    [["dog", "yak", "cat"], [datetime.date(2000, 1, day) for day in (2, 3, 1)]],
    ids=["text", "dates"],
)
def test_given_classes_keep_their_order_and_cost_no_pass_through_the_transformation(tmp_path, classes):
    def counted(batch):
        with (tmp_path / "rows").open("a") as file:
            file.write("x" * len(batch["y"]))
        return batch

    x, y = rows(2, 24_000)
    params = {
        "classes": classes,
        "class_weight": {classes[0]: 2},
        "shuffle": False,
        "train_steps_per_epoch": 1,
    }
    path = write_rows(tmp_path / "train", [[100] * 240], x=x, y=[classes[each] for each in 2 * y])
    model = estimator(Torch(), 3, batch_transformation_fn=counted, **params).fit_on_parquet(train_path=path)
    assert model.getClasses() == classes
    expected = descend(x[:24], np.eye(3)[2 * y[:24]], 3, 1, 2 - y[:24])
    np.testing.assert_allclose(learnt(Torch(), model, 3), expected, atol=1e-5)
    assert (tmp_path / "rows").stat().st_size < 24_000


@pytest.mark.release_except("torch")
def test_a_continued_run_keeps_its_classes_and_refuses_a_new_one(framework, tmp_path, store):
    x, y = rows(3)
    fit = estimator(framework, 3, store=store, run_id="animals")
    fit.fit_on_parquet(train_path=write_rows(tmp_path / "all", x=x, y=NAMES[y]))
    fewer = np.maximum(y, 1)
    model = fit.fit_on_parquet(train_path=write_rows(tmp_path / "fewer", x=x, y=NAMES[fewer]))
    assert model.getClasses() == list(NAMES)
    first = descend(x, np.eye(3)[y], 3, 1)
    step = LR * np.c_[x, np.ones(24)].T @ (probabilities(first, x) - np.eye(3)[fewer]) / 24
    np.testing.assert_allclose(learnt(framework, model, 3), first - step, atol=1e-5)
    with pytest.raises(ValueError, match=r"holds \['ant'\], and the network's classes are \['cat', 'dog'"):
        fit.fit_on_parquet(train_path=write_rows(tmp_path / "new", x=x, y=["ant", "cat"] * 12))


@pytest.mark.release_except("torch")
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_model_fn_and_a_task_are_a_whole_estimator(framework, tmp_path, task):
    x, y = rows(3)
    seen = tmp_path / "seen"

    def network(columns):
        seen.write_text(repr((columns["y"].classes, columns["y"].mean)))
        from tests.tasks.networks import keras_network

        return (keras_network if framework.name == "keras" else torch_network)(
            len(columns["y"].classes or [0])
        )

    path = write_rows(tmp_path / "rows", x=x, y=2 * y)
    model = estimator(framework, model_fn=network, task=task).fit_on_parquet(train_path=path, val_path=path)
    assert seen.read_text() == repr(((0, 2, 4), None) if task == "classification" else (None, 1.5))
    # Adam's first step moves each weight by its rate, against the gradient.
    if task == "classification":
        direction = descend(x, np.eye(3)[y], 3, 1)
    else:
        direction = np.c_[x, np.ones(24)].T @ y[:, None]
    weights = learnt(framework, model, direction.shape[1])
    np.testing.assert_allclose(weights, 1e-3 * np.sign(direction), rtol=1e-3)
    if task == "regression":
        errors = np.c_[x, np.ones(24)] @ weights[:, 0] - 2 * y
        assert model.getEpochMetrics()[0]["val_loss"] == pytest.approx(np.mean(errors**2), rel=1e-5)


def weighted_loop(ctx, width=None, reads_weights=True):
    network = ctx.prepare(torch_network(width or len(ctx.columns["y"].classes)))
    optimizer = torch.optim.SGD(network.parameters(), LR)
    ctx.track(model=network, optimizer=optimizer)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            losses = nn.functional.cross_entropy(network(batch["x"]), batch["y"], reduction="none")
            optimizer.zero_grad()
            ctx.backward((losses * (batch["class_weight"] if reads_weights else 1)).mean())
            optimizer.step()
    return network


def test_a_train_fn_gets_indices_and_weights_and_is_refused_if_it_misuses_them(tmp_path):
    x, y = rows(3)
    path = write_rows(tmp_path, x=x, y=NAMES[y])
    fit = estimator(Torch(), train_fn=weighted_loop, class_weight="balanced")
    expected = descend(x, np.eye(3)[y], 3, 1, compute_sample_weight("balanced", y))
    np.testing.assert_allclose(learnt(Torch(), fit.fit_on_parquet(train_path=path), 3), expected, atol=1e-5)
    with pytest.raises(REFUSED, match=r"class_weight would not weight.*batch\['class_weight'\]"):
        fit.setTrainFn(lambda ctx: weighted_loop(ctx, reads_weights=False)).fit_on_parquet(train_path=path)
    with pytest.raises(REFUSED, match="must give 3 values a row, but it gives 4"):
        fit.setTrainFn(lambda ctx: weighted_loop(ctx, 4)).fit_on_parquet(train_path=path)


@release
@pytest.mark.parametrize("given", ["model", "model_fn"])
def test_a_lightning_module_keeps_its_own_steps(tmp_path, given):
    def fit(width, **params):
        params[given] = Classifier(width) if given == "model" else lambda: Classifier(width)
        return estimator(Lightning(), epochs=2, **params).fit_on_parquet(train_path=path)

    x, y = rows(3)
    path = write_rows(tmp_path, x=x, y=NAMES[y])
    np.testing.assert_allclose(learnt(Lightning(), fit(3), 3), descend(x, np.eye(3)[y], 3, 2), atol=1e-5)
    with pytest.raises(REFUSED, match="must give 3 values a row, but it gives 5"):
        fit(5)
    with pytest.raises(REFUSED, match="class_weight gives a batch 'class_weight', but Classifier never"):
        fit(3, class_weight="balanced")


class Ending(nn.Module):
    def __init__(self, width, function):
        super().__init__()
        self.linear, self.function = torch_network(width), function

    def forward(self, x):
        return self.function(self.linear(x))


def own_fit(network, path, **params):
    fit = estimator(Torch(), model=network, optimizer=torch.optim.SGD(network.parameters(), LR), **params)
    return fit.fit_on_parquet(train_path=path)


@pytest.mark.parametrize(
    ("width", "network"),
    [
        (1, lambda: Ending(1, lambda z: z.sigmoid().squeeze())),
        (1, lambda: Ending(1, lambda z: z[:, 0])),
        (2, lambda: Ending(2, lambda z: z.log_softmax(1).exp())),
        (2, lambda: Ending(2, lambda z: z.exp() / z.exp().sum(1, keepdim=True))),
        (1, lambda: torch.jit.script(torch_network(1, "sigmoid"))),
        (1, lambda: torch.jit.script(torch_network(1))),
        pytest.param(1, lambda: torch.compile(torch_network(1, "sigmoid"), backend="eager"), marks=release),
    ],
    ids=["function", "logit", "exp-of-log", "by-hand", "script", "script-logit", "compiled"],
)
def test_an_activation_is_found_where_no_layer_shows_it(tmp_path, width, network):
    x, y = rows(2)
    model = own_fit(network(), write_rows(tmp_path, x=x, y=y), epochs=2)
    np.testing.assert_allclose(learnt(Torch(), model, width), descend(x, np.eye(2)[y], width, 2), atol=1e-5)


def test_an_output_that_nothing_explains_is_refused_until_the_loss_or_the_user_does(tmp_path):
    x, y = rows(2)
    path, network = write_rows(tmp_path, x=x, y=y), Ending(1, lambda z: 1 / (1 + (-z).exp()))
    with pytest.raises(ValueError, match="Pass output_kind"):
        own_fit(network, path)
    for params in ({"output_kind": "probabilities"}, {"loss": nn.BCELoss()}):
        model = own_fit(network, path, **params)
        np.testing.assert_allclose(learnt(Torch(), model, 1), descend(x, np.eye(2)[y], 1, 1), atol=1e-5)


@pytest.mark.release_except("torch")
def test_a_wrong_width_or_a_loss_that_mistakes_the_outputs_is_refused_before_training(framework, tmp_path):
    x, y = rows(3)
    path = write_rows(tmp_path, x=x, y=NAMES[y])
    for width in (1, 4):
        with pytest.raises(ValueError, match=f"3 classes .* must give 3 values a row, but it gives {width}"):
            estimator(framework, width).fit_on_parquet(train_path=path)
    if framework.name == "keras":
        mistakes = [(None, "sparse_categorical_crossentropy", "logits.*takes probabilities")]
    else:
        mistakes = [
            ("softmax", nn.CrossEntropyLoss(), "probabilities.*takes logits"),
            (None, nn.NLLLoss(), "logits.*takes log-probabilities"),
        ]
    for activation, loss, message in mistakes:
        with pytest.raises(ValueError, match=f"The network gives {message}"):
            estimator(framework, 3, activation, loss=loss).fit_on_parquet(train_path=path)


@pytest.mark.parametrize(
    ("labels", "params", "message"),
    [
        (["a"] * 4, {}, r"two classes or more.*\['a'\]"),
        ([0.0, 1.0, np.nan, 1.0], {}, "null or NaN in 1 rows"),
        (list(np.arange(101) / 7), {}, 'at most 100 classes. If it is an amount, use task="regression"'),
        (list(range(100_001)), {}, "100,001 distinct values.*at most 100,000 classes"),
        ([[0, 1], [1, 0]], {}, "several values in a row"),
        (["a", "b"], {"class_weight": {0: 1, 1: 2}}, r"names \[0, 1\], but the classes .* are \['a', 'b'\]"),
        ([0, 1], {"class_weight": {0: 0, 1: 0}}, "0 for every class"),
        (
            [0, 1],
            {"class_weight": "balanced", "task": "regression"},
            "class_weight needs one label of classes",
        ),
        (["a", "b"], {"task": "regression"}, "holds text"),
        (
            ["a", "b"],
            {"task": "regression", "model": None, "optimizer": None, "model_fn": nn.Identity},
            "holds text",
        ),
        ([0, 1], {"label_cols": ["y", "x"]}, "needs one label"),
        ([0, 1], {"label_cols": None}, "needs one label"),
        (["a", "c"], {"classes": ["b", "a"]}, r"holds \['c'\]"),
        ([0, 1], {"classes": [1, 0]}, "ascending order"),
        ([0, 1], {"classes": [0, "a"]}, "distinct values of one type"),
        ([{"a": 1}, {"a": 2}], {}, "'y'"),
        ([0, 1], {"task": "regression", "probabilityCol": "p"}, "probabilityCol would have no effect"),
    ],
    ids=lambda each: "" if isinstance(each, list) else None,
)
def test_what_a_task_cannot_do_is_refused(tmp_path, labels, params, message):
    path = write_rows(tmp_path, x=np.zeros(len(labels)), y=labels)
    with pytest.raises(ValueError, match=message):
        estimator(Torch(), 2, **params).fit_on_parquet(train_path=path)


@pytest.mark.parametrize("value", ["auto", [1, 2], {0: -1}, {0: float("nan")}])
def test_class_weight_is_checked_when_it_is_set(value):
    with pytest.raises(ValueError, match="class_weight"):
        TorchEstimator(class_weight=value)


@pytest.mark.release_except("torch")
@pytest.mark.parametrize(("width", "activation"), [(1, "sigmoid"), (2, None)])
def test_predict_gives_the_columns_of_transform_down_to_one_row(framework, tmp_path, width, activation):
    x, y = rows(2)
    model = estimator(framework, width, activation).fit_on_parquet(
        train_path=write_rows(tmp_path, x=x, y=NAMES[y])
    )
    expected = probabilities(descend(x, np.eye(2)[y], width, 1), x)
    for count in (1, 24):
        scored = model.predict(pa.table({"x": list(x[:count]), "y": NAMES[y[:count]]})).to_pydict()
        np.testing.assert_allclose(scored["probability"], expected[:count], atol=1e-5)
        assert scored["predictedLabel"] == NAMES[expected[:count].argmax(1)].tolist()
        assert scored["y__index"] == y[:count].tolist()
