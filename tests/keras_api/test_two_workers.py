"""Two worker processes on TensorFlow. Each launch is slow, so each serves several tests."""

import csv
import json
import os
from types import SimpleNamespace

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from keras import layers

import horovod_spark_ext as hvd
from horovod_spark_ext import DivergedError
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.keras import BestModelCheckpoint, callbacks
from tests.keras_api.fitting import Fitter, assert_same_weights, distance, network, rows, train_alone


class Witness(keras.callbacks.Callback):
    """Writes down what its rank saw at the end of each epoch."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.seen = folder, {"epochs": [], "steps": [], "validated": []}

    def weights(self):
        return [each.tolist() for each in self.model.get_weights()]

    def on_test_begin(self, logs=None):
        self.seen["validated"].append(self.weights())

    def on_epoch_end(self, epoch, logs=None):
        self.seen["epochs"].append({"logs": dict(logs), "weights": self.weights()})

    def on_train_end(self, logs=None):
        sockets = psutil.Process().net_connections("tcp")
        listeners = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
        self.seen.update(
            final=self.weights(),
            iterations=int(self.model.optimizer.iterations),
            listeners=listeners,
            threads=psutil.Process().num_threads(),
            greeting=os.environ.get("GREETING"),
            floatx=keras.config.floatx(),
            policy=keras.config.dtype_policy().name,
        )
        (self.folder / f"{hvd.rank()}.json").write_text(json.dumps(self.seen))


class StepWitness(Witness):
    def on_train_batch_end(self, batch, logs=None):
        self.seen["steps"].append(logs["loss"])


def launch(folder, train, val=None, witness=Witness, after=(), **parameters):
    fit = Fitter(folder)
    parameters["callbacks"] = [*parameters.get("callbacks", ()), witness(folder), *after]
    fitted = fit(train, val, backend=LocalBackend(2, timeout=200), **parameters)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return SimpleNamespace(fitted=fitted, history=fitted.getHistory(), ranks=ranks, folder=folder, fit=fit)


def two_heads():
    keras.utils.set_random_seed(0)
    x, ids = keras.Input((3,)), keras.Input((), dtype="int64")
    frozen = layers.Dense(4, "tanh", trainable=False)
    hidden = layers.Concatenate()([frozen(x), layers.Embedding(16, 2)(ids)])
    return keras.Model(
        [x, ids], [layers.Dense(1, "sigmoid", name="a")(hidden), layers.Dense(1, name="b")(hidden)]
    )


def two_head_rows(count, seed):
    data = rows(count, seed)
    data["y"][::3] = 1 - data["y"][::3]
    return {**data, "id": np.arange(count), "z": data["x"][:, 0] ** 3, "w": np.linspace(0.5, 2, count)}


def two_head_arguments(rate):
    schedule = keras.optimizers.schedules.ExponentialDecay(rate, 1, 0.9)
    return {
        "optimizer": keras.optimizers.SGD(schedule, momentum=0.5, global_clipnorm=0.3),
        "loss": ["binary_crossentropy", "mse"],
        "loss_weights": [1.0, 0.5],
        "metrics": {"a": [keras.metrics.AUC(name="auc")], "b": [keras.metrics.R2Score(name="r2")]},
    }


TRAIN, VAL = two_head_rows(16, 0), two_head_rows(11, 1)


@pytest.fixture(scope="module")
def averaged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("averaged")
    (folder / "blocked").mkdir()
    (folder / "blocked" / "torch.py").write_text("raise ImportError('torch is not installed')")
    path = os.pathsep.join([str(folder / "blocked"), os.environ["PYTHONPATH"]])
    run = launch(
        folder,
        TRAIN,
        VAL,
        model=two_heads(),
        feature_cols=["x", "id"],
        label_cols=["y", "z"],
        sample_weight_col="w",
        batch_size=8,
        val_batch_size=4,
        epochs=4,
        backend_env={"PYTHONPATH": path, "GREETING": "hello"},
        **two_head_arguments(0.25),
    )
    x, y = [TRAIN["x"], TRAIN["id"]], [TRAIN["y"][:, None], TRAIN["z"][:, None]]
    run.alone = train_alone(two_heads(), x, y, 3, TRAIN["w"], **two_head_arguments(0.5))
    run.last_step = run.alone.train_on_batch(x, y, TRAIN["w"], return_dict=True)
    return run


@pytest.mark.release
def test_two_workers_without_torch_clip_the_mean_gradient_as_one_process_does(averaged):
    assert_same_weights(averaged.fitted.getModel(), averaged.alone)
    assert distance(averaged.alone, two_heads()) > 0.1
    assert averaged.ranks[0]["final"] == averaged.ranks[1]["final"]


def test_auc_and_every_other_metric_equal_one_process_on_uneven_batches(averaged):
    x, y = [VAL["x"], VAL["id"]], [VAL["y"][:, None], VAL["z"][:, None]]
    val = averaged.alone.test_on_batch(x, y, VAL["w"], return_dict=True)
    expected = {**averaged.last_step, **{f"val_{name}": value for name, value in val.items()}}

    assert {"a_auc", "val_a_auc", "val_b_r2", "val_b_loss"} < set(expected)
    assert 0 < expected["val_a_auc"] < 1
    for rank in averaged.ranks:
        assert rank["epochs"][-1]["logs"] == pytest.approx(expected, abs=1e-5)


def test_a_schedule_comes_back_unscaled_in_the_model_and_in_a_checkpoint_that_keras_loads(averaged):
    (path,) = averaged.fit.store.get_checkpoints(averaged.fitted.getRunId(), suffix=".keras")
    saved = keras.models.load_model(averaged.fit.store.get_localized_path(path))

    assert_same_weights(saved, averaged.fitted.getModel(), 0)
    for model in (saved, averaged.fitted.getModel()):
        assert model.optimizer.get_config()["learning_rate"]["class_name"] == "ExponentialDecay"
        assert float(model.optimizer.learning_rate) == pytest.approx(0.25 * 0.9**4)


def test_backend_env_reaches_the_workers(averaged):
    assert [rank["greeting"] for rank in averaged.ranks] == ["hello", "hello"]


def test_workers_on_one_host_accept_connections_from_loopback_only(averaged):
    for rank in averaged.ranks:
        assert set(rank["listeners"]) == {"127.0.0.1"}


class RankInLogs(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["rank"] = float(hvd.rank())


class SavesItsRank(keras.callbacks.ModelCheckpoint):
    def on_train_begin(self, logs=None):
        self.filepath = self.filepath.replace("RANK", str(hvd.rank()))


# Validation's labels are the opposite of training's, so every epoch makes it worse.
OPPOSITE = {"x": rows(64)["x"][:5], "y": 1 - rows(64)["y"][:5]}


@pytest.fixture(scope="module")
def stopped_early(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped_early")
    return launch(
        folder,
        rows(64),
        OPPOSITE,
        model=network(layers.BatchNormalization(momentum=0.5)),
        optimizer=keras.optimizers.SGD(0.25),
        loss="binary_crossentropy",
        batch_size=8,
        val_batch_size=1,
        epochs=20,
        callbacks=[
            RankInLogs(),
            callbacks.MetricAverageCallback(),
            keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
            keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=0),
            SavesItsRank(str(folder / "saved" / "RANK-{epoch}.keras")),
            keras.callbacks.CSVLogger(folder / "log.csv", append=True),
        ],
        checkpoint_callback=BestModelCheckpoint("val_loss", mode="max"),
    )


@pytest.mark.release
def test_callbacks_take_the_same_decisions_on_both_ranks(stopped_early):
    first, second = stopped_early.ranks
    losses = stopped_early.history["val_loss"]
    best = int(np.argmin(losses))

    assert first["epochs"] == second["epochs"]
    assert len(losses) == best + 4 < 20
    assert stopped_early.history["learning_rate"][0] == 0.5
    assert stopped_early.history["learning_rate"][-1] == stopped_early.history["learning_rate"][best] / 4
    assert first["final"] == second["final"] == first["epochs"][best]["weights"]


def test_ranks_whose_validation_rows_disagree_stop_in_one_epoch_by_the_overall_loss(tmp_path):
    # Only the bias learns: 0.2, 0.36, 0.49, 0.59. One rank's loss falls, the other's rises, and their mean
    # is least at 0.5.
    train = {"x": np.zeros((2, 3)), "y": np.ones(2)}
    run = launch(
        tmp_path,
        train,
        {**train, "y": np.array([1.0, 0.0])},
        model=keras.Sequential([keras.Input((3,)), layers.Dense(1)]),
        optimizer=keras.optimizers.SGD(0.05),
        loss="mse",
        batch_size=1,
        epochs=9,
        callbacks=[keras.callbacks.EarlyStopping(patience=1)],
    )

    bias = 1 - 0.8 ** np.arange(1, 5)
    assert run.history["val_loss"] == pytest.approx((bias**2 + (1 - bias) ** 2) / 2)
    assert [len(rank["epochs"]) for rank in run.ranks] == [4, 4]


def test_batch_norm_statistics_agree_before_validation_and_saving(stopped_early):
    first, second = stopped_early.ranks
    saved = keras.models.load_model(stopped_early.folder / "saved" / "0-1.keras")

    assert first["validated"] == second["validated"]
    assert_same_weights(saved, second["validated"][0], 0)
    assert np.abs(saved.layers[1].moving_mean).max() > 0
    assert float(saved.optimizer.learning_rate) == 0.25


def test_a_filler_batch_does_not_count(stopped_early):
    saved = keras.models.load_model(stopped_early.folder / "saved" / "0-1.keras")

    expected = saved.test_on_batch(OPPOSITE["x"], OPPOSITE["y"])
    assert stopped_early.history["val_loss"][0] == pytest.approx(expected, rel=1e-5)


def test_only_rank_0_writes_files(stopped_early):
    epochs = len(stopped_early.history["loss"])
    with open(stopped_early.folder / "log.csv") as file:
        logged = [row["epoch"] for row in csv.DictReader(file)]

    assert set(os.listdir(stopped_early.folder / "saved")) == {f"0-{n + 1}.keras" for n in range(epochs)}
    assert logged == [str(epoch) for epoch in range(epochs)]


def test_fit_returns_the_epoch_that_the_checkpoint_callback_chose_with_its_rate_unscaled(stopped_early):
    chosen = int(np.argmax(stopped_early.history["val_loss"]))
    model = stopped_early.fitted.getModel()

    assert_same_weights(model, stopped_early.ranks[1]["epochs"][chosen]["weights"], 0)
    rate = stopped_early.history["learning_rate"][chosen]
    assert float(model.optimizer.learning_rate) in (rate / 2, rate / 4)  # The plateau may have halved it.


def test_metric_average_callback_averages_what_a_callback_logged(stopped_early):
    assert set(stopped_early.history["rank"]) == {0.5}


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.abs(self(data[0], training=True) - data[1]) ** 3)
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return {"loss": loss, "rows": tf.cast(tf.shape(data[1])[0], "float32")}


def own_step():
    keras.utils.set_random_seed(0)
    return OwnStep([keras.Input((3,)), layers.Dense(4, "tanh"), layers.Dense(1)])


class RankOneActsAlone(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        if hvd.rank() == 1:
            self.model.set_weights([each / 2 for each in self.model.get_weights()])

    def on_train_batch_end(self, batch, logs=None):
        if hvd.rank() == 1 and int(self.model.optimizer.iterations) == 203:
            self.model.stop_training = True


@pytest.fixture(scope="module")
def stopped_by_one(tmp_path_factory):
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    try:
        run = launch(
            tmp_path_factory.mktemp("stopped_by_one"),
            rows(8),
            witness=StepWitness,
            model=own_step(),
            optimizer=keras.optimizers.SGD(0.01),
            batch_size=4,
            train_steps_per_epoch=100,
            epochs=5,
            gradient_compression=hvd.Compression.fp16,
            callbacks=[
                RankOneActsAlone(),
                callbacks.BroadcastGlobalVariablesCallback(1),
                callbacks.LearningRateWarmupCallback(0.01, warmup_epochs=1),
            ],
        )
        run.alone, run.losses = own_step(), []
        run.alone.set_weights([each / 2 for each in run.alone.get_weights()])
        run.alone.compile(keras.optimizers.SGD(0.01))
        for step in range(1, 204):
            run.alone.optimizer.learning_rate = 0.01 + 0.01 * min(1, step / 100)
            x, y = rows(8)["x"].astype("float64"), rows(8)["y"].astype("float64")[:, None]
            run.losses.append(run.alone.train_on_batch(x, y, return_dict=True)["loss"])
        return run
    finally:
        keras.config.set_floatx("float32")
        keras.config.set_dtype_policy("float32")


def test_one_rank_stopping_in_mid_epoch_stops_both_at_that_step(stopped_by_one):
    assert [rank["iterations"] for rank in stopped_by_one.ranks] == [203, 203]
    assert len(stopped_by_one.history["loss"]) == 3


def test_a_custom_train_step_warms_up_from_the_broadcast_weights_on_16_bit_gradients(stopped_by_one):
    # In float64 the two would agree to 1e-12 but for the compression.
    assert 1e-8 < distance(stopped_by_one.fitted.getModel(), stopped_by_one.alone) < 1e-3
    assert stopped_by_one.history["lr"] == pytest.approx([0.02] * 3)


def test_a_custom_step_logs_the_mean_of_the_ranks_at_every_step(stopped_by_one):
    first, second = stopped_by_one.ranks

    assert first["steps"] == second["steps"] == pytest.approx(stopped_by_one.losses, rel=1e-2)
    assert stopped_by_one.history["rows"] == [4, 4, 4]


def test_floatx_and_the_dtype_policy_reach_the_workers(stopped_by_one):
    assert {(rank["floatx"], rank["policy"]) for rank in stopped_by_one.ranks} == {("float64", "float64")}


def test_collectives_leave_no_thread_behind_at_each_step(stopped_by_one, averaged):
    assert stopped_by_one.ranks[0]["threads"] < averaged.ranks[0]["threads"] + 100


def overflowing(y, predicted):
    """Infinite where the label is 2, though the weights stay finite, so that only one rank sees it."""
    return (y - predicted) ** 2 + keras.ops.where(y == 2, np.inf, 0.0)


class WritesEachStep(StepWitness):
    def on_train_batch_end(self, batch, logs=None):
        super().on_train_batch_end(batch, logs)
        self.on_train_end()


def test_terminate_on_nan_stops_both_ranks_when_one_has_the_bad_row(tmp_path):
    data = rows(32)
    data["y"][5] = 2

    with pytest.raises(DivergedError, match="not finite at step") as caught:
        launch(
            tmp_path,
            data,
            witness=WritesEachStep,
            model=network(),
            optimizer="sgd",
            loss=overflowing,
            batch_size=4,
            shuffle=False,
            epochs=3,
            callbacks=[keras.callbacks.TerminateOnNaN()],
        )

    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["steps"] == second["steps"]
    assert np.isinf(first["steps"]).tolist() == [False] * (len(first["steps"]) - 1) + [True]
    assert first["iterations"] == second["iterations"] == len(first["steps"]) < 4
    assert f"step {len(first['steps'])} of epoch 1" in str(caught.value)


class Pair(keras.Model):
    """Its step is a graph of its own, and uses an optimizer of each kind that `compile` can leave."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.body = keras.Sequential([keras.Input((3,)), layers.Dense(2, kernel_initializer="ones")])
        self.head = layers.Dense(1, kernel_initializer="ones")

    def compile(self, head_optimizer, loss_fn, body_rate=1.0):
        super().compile()
        self.head_optimizer, self.error_of = head_optimizer, loss_fn
        self.body.compile(keras.optimizers.SGD(body_rate))

    def call(self, x):
        return self.head(self.body(x))

    @tf.function
    def train_step(self, data):
        with tf.GradientTape(persistent=True) as tape:
            error = self.error_of(data[1], self(data[0]))
        for optimizer, part in ((self.head_optimizer, self.head), (self.body.optimizer, self.body)):
            optimizer.apply(tape.gradient(error, part.trainable_weights), part.trainable_weights)
        return {"error": error}

    @tf.function
    def test_step(self, data):
        return {"error": self.error_of(data[1], self(data[0]))}


def test_every_optimizer_that_a_models_own_compile_leaves_gets_the_mean_gradient_of_uneven_shares(tmp_path):
    data, model = rows(5), Pair()
    model(data["x"])
    model.compile(keras.optimizers.SGD(0.02), keras.losses.Huber(0.5), body_rate=0.05)
    fit = Fitter(tmp_path)
    arguments = {"loader_num_epochs": 1, "scale_lr": False, "run_id": "pair"}

    path = fit.write(data)
    fit(path, model=model, **arguments)
    fitted = fit(path, path, model=model, backend=LocalBackend(2, timeout=200), **arguments)

    model.fit(data["x"], data["y"][:, None], epochs=2, verbose=0)
    assert_same_weights(fitted.getModel(), model, 1e-6)


class Branching(keras.Sequential):
    @tf.function(jit_compile=True)
    def train_step(self, data):
        x, y = data
        if tf.reduce_max(y) >= 0:
            y = y * 2
        return super().train_step((x, y))

    @tf.function
    def test_step(self, data):
        x, y = data
        if tf.reduce_max(y) >= 0:
            y = y * 2
        return super().test_step((x, y))


@pytest.mark.release
def test_steps_that_are_graphs_of_their_own_may_ask_for_xla_and_branch_on_a_tensor(tmp_path):
    data, model = rows(8), Branching([keras.Input((3,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    backend = LocalBackend(2, timeout=200)

    fitted = Fitter(tmp_path)(data, data, model=model, batch_size=4, scale_lr=False, backend=backend)

    batch = data["x"], data["y"][:, None]
    history = model.fit(*batch, validation_data=batch, verbose=0).history
    assert_same_weights(fitted.getModel(), model, 1e-6)
    assert fitted.getHistory()["val_loss"] == pytest.approx(history["val_loss"], rel=1e-5)
