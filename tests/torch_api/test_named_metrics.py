"""A metric by name has the value that scikit-learn gives for all the rows."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.training import weighting
from tests.contract.frameworks import Lightning, Torch, write_rows
from tests.contract.loaders import PlainLoader
from tests.recovery.loaders import preempted_after

ROWS = 48
_random = np.random.default_rng(0)
# They are rounded, so that some tie.
LOGITS = _random.normal(size=(ROWS, 4)).round(1).astype(np.float32)
SHARES = torch.tensor(LOGITS).double().softmax(1).numpy()
CHANCES = 1 / (1 + np.exp(-LOGITS))
CLASSES = (LOGITS + _random.normal(size=LOGITS.shape)).argmax(1)
FLAGS = (LOGITS + _random.normal(size=LOGITS.shape) > 0).astype(np.int64)
CLASS_METRICS = ["accuracy", "auc", "f1"]


def estimator(framework, loss, names, **params):
    class Echo(nn.Module):
        """Its outputs are its inputs."""

        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.zeros(()))

        def forward(self, *columns):
            return [each + self.shift for each in columns]

    model = Echo()
    parts = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0), "loss": loss}
    return framework.estimator(**parts, metrics=names, **params)


def binary(truth, scores, threshold):
    return {
        "accuracy": metrics.accuracy_score(truth, scores > threshold),
        "auc": metrics.roc_auc_score(truth, scores),
        "f1": metrics.f1_score(truth, scores > threshold, average="binary" if truth.ndim == 1 else "macro"),
    }


def multi_class(classes, shares):
    return {
        "accuracy": metrics.accuracy_score(classes, shares.argmax(1)),
        "auc": metrics.roc_auc_score(classes, shares, multi_class="ovr"),
        "f1": metrics.f1_score(classes, shares.argmax(1), average="macro"),
    }


def errors(truth, values):
    return {
        "mae": metrics.mean_absolute_error(truth, values),
        "mse": metrics.mean_squared_error(truth, values),
        "rmse": metrics.root_mean_squared_error(truth, values),
    }


def log_loss(shares, classes):
    return functional.nll_loss(shares.log(), classes)


LOGIT, CHANCE, FLAG = LOGITS[:, 0], CHANCES[:, 0], FLAGS[:, 0]
IS_KEPT = np.arange(ROWS) % 5 > 0
# Each has the loss, the outputs, the labels and the expected values.
CASES = {
    "logits": (nn.BCEWithLogitsLoss(), LOGIT, FLAG, binary(FLAG, LOGIT, 0) | errors(FLAG, CHANCE)),
    "logits between 0 and 1": (
        lambda output, label: functional.binary_cross_entropy(output.sigmoid(), label),
        CHANCE,
        FLAG,
        binary(FLAG, CHANCE, 0),
    ),
    "probabilities": (nn.BCELoss(), CHANCE, FLAG == 1, binary(FLAG, CHANCE, 0.5) | errors(FLAG, CHANCE)),
    "values beyond 0 and 1": (nn.MSELoss(), LOGIT, FLAG, binary(FLAG, LOGIT, 0.5)),
    "two classes": (
        nn.CrossEntropyLoss(),
        LOGITS[:, :2],
        FLAG,
        binary(FLAG, np.float64(LOGITS[:, 1]) - LOGIT, 0),
    ),
    "classes": (nn.CrossEntropyLoss(), LOGITS, CLASSES, multi_class(CLASSES, SHARES)),
    "classes as floats": (nn.NLLLoss(), np.log(SHARES), CLASSES * 1.0, multi_class(CLASSES, SHARES)),
    "classes by probabilities": (log_loss, SHARES, CLASSES, multi_class(CLASSES, SHARES)),
    "one-hot": (nn.CrossEntropyLoss(), LOGITS, np.eye(4)[CLASSES], multi_class(CLASSES, SHARES)),
    "ignored": (
        partial(functional.cross_entropy, ignore_index=-1),
        LOGITS,
        np.where(IS_KEPT, CLASSES, -1),
        multi_class(CLASSES[IS_KEPT], SHARES[IS_KEPT]),
    ),
    "tokens": (
        lambda output, label: functional.cross_entropy(output.view(-1, 4), label.view(-1)),
        np.c_[LOGITS, LOGITS[::-1]],
        np.c_[CLASSES, np.where(IS_KEPT, CLASSES, -100)[::-1]],
        multi_class(np.r_[CLASSES, CLASSES[IS_KEPT]], np.r_[SHARES, SHARES[IS_KEPT]]),
    ),
    "several labels": (
        nn.BCEWithLogitsLoss(pos_weight=torch.ones(4) * 3),
        LOGITS,
        FLAGS,
        binary(FLAGS, LOGITS, 0),
    ),
    "regression": (nn.L1Loss(), LOGIT, LOGITS[:, 1], errors(LOGITS[:, 1], LOGIT)),
}


def check(epoch, expected, label=""):
    for prefix in ("", "val_"):
        assert {name: epoch[prefix + label + name] for name in expected} == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_a_metric_by_name_equals_scikit_learns(case, tmp_path):
    loss, x, y, expected = CASES[case]
    path = write_rows(tmp_path, x=x, y=y)
    shapes = [[2, 4]] if case == "tokens" else None
    model = estimator(Torch(), loss, list(expected), input_shapes=shapes, val_batch_size=47, epochs=2)
    for epoch in model.fit_on_parquet(train_path=path, val_path=path).getEpochMetrics():
        check(epoch, expected)


@pytest.mark.parametrize(
    ("framework", "workers"),
    [
        (Lightning(), 1),
        (Torch(), 3),
        pytest.param(Lightning(), 3, marks=pytest.mark.release),
        pytest.param(Torch(), 8, marks=pytest.mark.release),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_each_labels_metrics_are_exact_over_workers_with_unequal_rows(framework, workers, tmp_path):
    path = write_rows(tmp_path, a=LOGIT, b=LOGITS, flag=FLAG, kind=CLASSES)
    params = {
        "feature_cols": ["a", "b"],
        "label_cols": ["flag", "kind"],
        "batch_size": 2,
        "val_batch_size": 7,
    }
    params |= {"backend": LocalBackend(workers)} if workers > 1 else {}
    losses = [nn.BCEWithLogitsLoss(), nn.CrossEntropyLoss()]
    model = estimator(framework, losses, CLASS_METRICS, **params).fit_on_parquet(
        train_path=path, val_path=path
    )
    [epoch] = model.getEpochMetrics()
    check(epoch, binary(FLAG, LOGIT, 0), "flag_")
    check(epoch, multi_class(CLASSES, SHARES), "kind_")


def test_a_fit_that_resumes_inside_an_epoch_has_the_metrics_of_the_whole_epoch(tmp_path, store):
    loss, x, y, expected = CASES["logits"]
    paths = dict.fromkeys(("train_path", "val_path"), write_rows(tmp_path / "rows", x=x, y=y))
    fit = estimator(Torch(), loss, list(expected), store=store, run_id="run", checkpoint_every_n_steps=2)
    with pytest.raises(WorkerError, match="preempted"):
        fit.fit_on_parquet({"data_loader_class": preempted_after(5)}, **paths)
    check(fit.fit_on_parquet({"data_loader_class": PlainLoader}, **paths).getEpochMetrics()[0], expected)


@pytest.mark.parametrize(
    ("case", "name", "cause"),
    [
        ("regression", "accuracy", "some of its values are not classes"),
        ("classes", "mse", r"the output has the shape \[batch, 4\], and the label \[batch\]"),
        ("classes", "auc", "it keeps every score"),
    ],
)
def test_a_metric_that_does_not_suit_its_label_is_refused(case, name, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(weighting, "MEMORY_LIMIT", 500)
    loss, x, y, _ = CASES[case]
    with pytest.raises(WorkerError, match=f"{name}' cannot be computed for the label 'y': {cause}"):
        estimator(Torch(), loss, name).fit_on_parquet(train_path=write_rows(tmp_path, x=x, y=y))


def test_the_loss_is_tried_on_labels_of_their_own_shape_and_must_take_them(tmp_path):
    def squeezing(output, label):
        return functional.binary_cross_entropy_with_logits(output[:, 0], label)

    def for_four_rows(output, label):
        return squeezing(output.view(4, 1), label)

    path = write_rows(tmp_path, x=LOGITS[:, :1], y=FLAG)
    fit = estimator(Torch(), squeezing, CLASS_METRICS, label_shapes=[[-1]])
    check(fit.fit_on_parquet(train_path=path, val_path=path).getEpochMetrics()[0], binary(FLAG, LOGIT, 0))
    with pytest.raises(WorkerError, match="does not show whether the outputs are logits"):
        fit.setLoss(for_four_rows).fit_on_parquet(train_path=path)
