"""The metrics that a plain module's fit takes by name, such as "accuracy".

Each adds up a rank's batches on the device and merges the ranks at the end of a phase, so its value is that
of all the rows. What an output means is read from its shape and from the loss, and never from the range of
a batch's values: small logits look like probabilities.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.scoring.logits import SUM_TOLERANCE, takes_logits
from horovod_spark_ext.torch.classification import OnCpu
from horovod_spark_ext.torch.objective import Loss, ignored_label
from horovod_spark_ext.training import weighting
from horovod_spark_ext.training.shapes import batch_shape, shape_of
from horovod_spark_ext.training.torch_worker import to_device

_CPU = torch.device("cpu")


class NamedMetric(ABC):
    """Adds up one metric of one label.

    Args:
        name: A key of ``NAMED_METRICS``.
        column: The label's column, for messages.
        loss: The label's loss, which tells whether the outputs are logits.
    """

    def __init__(self, name: str, column: str, loss: Loss) -> None:
        self._name, self._column, self._loss = name, column, loss
        self._sums: dict[str, torch.Tensor] = {}
        self._is_logit: bool | None = None  # The first batch settles these three.
        self._is_one_hot = False
        self._trial_error: str | None = None

    def add(self, output: Any, label: Any) -> None:
        """Count one batch. Leave out a batch that only keeps this rank in step."""
        if not torch.is_tensor(output) or not torch.is_tensor(label):
            self._refuse(f"it got a {type(output).__name__} and a {type(label).__name__}, not two tensors")
        output, is_first = torch.atleast_1d(output.detach()), self._is_logit is None
        is_alike = label.numel() == output.numel()
        if is_first:
            self._read_loss(output, label if is_alike else output)
        label = label.reshape(output.shape) if is_alike else label
        for key, value in self._count(output, label).items():
            total = self._sums.get(key)
            self._sums[key] = value.double() if total is None else total.to(value.device) + value
        if is_first:  # This waits for the device, so later batches are checked at the end of the phase.
            self._check_labels(self._sums)

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums = dict(state["sums"])

    def add_state(self, state: Mapping[str, Any]) -> None:
        """Count what another rank's ``state_dict`` has too."""
        self._sums |= {key: value + self._sums.get(key, 0) for key, value in state["sums"].items()}

    def finish(self, collectives: Collectives) -> float:
        """Return the value, the same on every rank, or NaN if it is not defined. Counting starts afresh."""
        shares = [each for each in collectives.allgather_object(to_device(self._sums, _CPU)) if each]
        self._sums = {}
        if not shares:
            return math.nan
        sums = {key: torch.stack([each[key] for each in shares]).sum(0) for key in shares[0]}
        self._check_labels(sums)
        return float(self._value(sums, collectives))

    @abstractmethod
    def _count(self, output: torch.Tensor, label: torch.Tensor) -> dict[str, torch.Tensor]:
        """Compute a batch's share of the sums."""

    @abstractmethod
    def _value(self, sums: Mapping[str, torch.Tensor], collectives: Collectives) -> torch.Tensor | float:
        """Compute the metric from the sums over all ranks."""

    def _read_loss(self, output: torch.Tensor, label: torch.Tensor) -> None:
        """Try the loss on made-up values, in the shapes of these tensors."""

        def loss_at(*values: float) -> float:
            pairs = zip((output, label), values, strict=True)
            given = [torch.full((2, *like.shape[1:]), each, dtype=output.dtype) for like, each in pairs]
            with torch.random.fork_rng([]), OnCpu():
                return float(self._loss(*given).mean())

        self._is_logit = takes_logits(loss_at)
        try:
            # A loss over exclusive classes looks only at the classes that the label names.
            self._is_one_hot = loss_at(0.25, 0) == loss_at(0.75, 0) and math.prod(output.shape[1:2]) > 1
        except Exception as error:  # The loss takes class numbers, or is made for real batches only.
            self._trial_error = repr(error)

    def _check_labels(self, sums: Mapping[str, torch.Tensor]) -> None:
        if sums.get("strays", 0) > 0:
            self._refuse(
                "some of its values are not classes. One output needs labels of 0 and 1, and n outputs need "
                "whole numbers from 0 to n - 1"
            )

    def _refuse_shapes(self, output: torch.Tensor, label: torch.Tensor) -> NoReturn:
        theirs, own = (batch_shape(shape_of(each)) for each in (output, label))
        self._refuse(f"the output has the shape {theirs}, and the label {own}")

    def _refuse(self, cause: str) -> NoReturn:
        raise ValueError(
            f"The metric {self._name!r} cannot be computed for the label {self._column!r}: {cause}. Choose "
            "another metric for this label, or pass a function of (output, label) or a torchmetrics object."
        )


class _Error(NamedMetric):
    """The mean absolute or squared error over all values. A logit counts as its probability."""

    def _count(self, output: torch.Tensor, label: torch.Tensor) -> dict[str, torch.Tensor]:
        if output.shape != label.shape:
            self._refuse_shapes(output, label)
        errors = (output.double().sigmoid() if self._is_logit else output.double()) - label.double()
        total = errors.abs().sum() if self._name == "mae" else errors.square().sum()
        return {"total": total, "values": torch.full_like(total, errors.numel())}

    def _value(self, sums: Mapping[str, torch.Tensor], collectives: Collectives) -> torch.Tensor:
        mean = sums["total"] / sums["values"]
        return mean.sqrt() if self._name == "rmse" else mean


class _ClassMetric(NamedMetric):
    """Brings a batch to scores of the shape [rows, classes], and counts it as one of two kinds."""

    def _count(self, output: torch.Tensor, label: torch.Tensor) -> dict[str, torch.Tensor]:
        if output.shape == label.shape and not self._is_one_hot:
            # Each value is a yes or a no. Only a matrix has a column for each of several labels.
            width = output.shape[1] if output.ndim == 2 else 1
            scores, label = output.reshape(-1, width), label.reshape(-1, width)
            return self._count_binary(scores, label == 1) | {"strays": ((label != 0) & (label != 1)).sum()}
        label = label.argmax(1) if output.shape == label.shape else label
        scores, label = self._by_class(output, label), label.reshape(-1)
        classes = label.long().clamp(0, scores.shape[1] - 1)
        is_kept = label.double() != ignored_label(self._loss)
        strays = (is_kept & (classes != label)).sum()
        return self._count_classes(scores, classes, is_kept) | {"strays": strays}

    def _by_class(self, output: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        """Find the axis of the classes: the second, as torch's losses have it, or else the last."""
        if label.numel() == 1:  # A network that squeezes its output loses the batch axis of a single row.
            return output.reshape(1, -1)
        for axis in (1, -1) if output.ndim > 1 else ():
            scores = output.movedim(axis, -1)
            if scores[..., 0].squeeze().shape == label.squeeze().shape:
                return scores.reshape(-1, scores.shape[-1])
        return self._refuse_shapes(output, label)

    def _is_yes(self, scores: torch.Tensor) -> torch.Tensor:
        if self._trial_error is not None:
            self._refuse(
                "its loss does not show whether the outputs are logits or probabilities, since on two "
                f"made-up rows it raised {self._trial_error}"
            )
        return scores > (0 if self._is_logit else 0.5)

    @abstractmethod
    def _count_binary(self, scores: torch.Tensor, truth: torch.Tensor) -> dict[str, torch.Tensor]:
        """Count rows that have a score and a boolean for each of one or more labels."""

    @abstractmethod
    def _count_classes(
        self, scores: torch.Tensor, classes: torch.Tensor, is_kept: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """Count rows that have a score for each class, and belong to one."""


class _Accuracy(_ClassMetric):
    def _count_binary(self, scores: torch.Tensor, truth: torch.Tensor) -> dict[str, torch.Tensor]:
        hits = (self._is_yes(scores) == truth).all(1).sum()
        return {"hits": hits, "rows": torch.full_like(hits, len(scores))}

    def _count_classes(
        self, scores: torch.Tensor, classes: torch.Tensor, is_kept: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        return {"hits": ((scores.argmax(1) == classes) & is_kept).sum(), "rows": is_kept.sum()}

    def _value(self, sums: Mapping[str, torch.Tensor], collectives: Collectives) -> torch.Tensor:
        return sums["hits"] / sums["rows"]


class _F1(_ClassMetric):
    """Counts each class's hits, and its mentions: the rows that have it plus those that are given it."""

    def _count_binary(self, scores: torch.Tensor, truth: torch.Tensor) -> dict[str, torch.Tensor]:
        guesses = self._is_yes(scores)
        return {"hits": (guesses & truth).sum(0), "mentions": guesses.sum(0) + truth.sum(0)}

    def _count_classes(
        self, scores: torch.Tensor, classes: torch.Tensor, is_kept: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        guesses, ones, zeros = scores.argmax(1), is_kept.long(), classes.new_zeros(scores.shape[1])
        hits = zeros.index_add(0, classes, ones * (guesses == classes))
        mentions = zeros.index_add(0, classes, ones).index_add(0, guesses, ones)
        if len(zeros) == 2:
            return {"hits": hits[1:], "mentions": mentions[1:]}
        return {"hits": hits, "class_mentions": mentions}

    def _value(self, sums: Mapping[str, torch.Tensor], collectives: Collectives) -> torch.Tensor:
        # As in scikit-learn, a class that never occurs is left out, and a label that never occurs scores 0.
        if "class_mentions" in sums:
            return (2 * sums["hits"] / sums["class_mentions"]).nanmean()
        return (2 * sums["hits"] / sums["mentions"]).nan_to_num().mean()


class _Auc(_ClassMetric):
    """The area under the ROC curve, which depends on the order of all scores and so must keep them."""

    def __init__(self, name: str, column: str, loss: Loss) -> None:
        super().__init__(name, column, loss)
        self._batches: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._bytes = 0

    def state_dict(self) -> dict[str, Any]:
        self._join()
        return super().state_dict() | {"batches": self._batches, "bytes": self._bytes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._batches, self._bytes = list(state["batches"]), state["bytes"]

    def add_state(self, state: Mapping[str, Any]) -> None:
        super().add_state(state)
        self._batches, self._bytes = [*self._batches, *state["batches"]], self._bytes + state["bytes"]

    def _count_binary(self, scores: torch.Tensor, truth: torch.Tensor) -> dict[str, torch.Tensor]:
        return self._keep(scores, truth)

    def _count_classes(
        self, scores: torch.Tensor, classes: torch.Tensor, is_kept: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        return self._keep(scores, classes.masked_fill(~is_kept, -1))

    def _keep(self, scores: torch.Tensor, truth: torch.Tensor) -> dict[str, torch.Tensor]:
        # This is a copy, because a network may fill the same memory again.
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32), copy=True)
        self._batches.append((scores, truth))
        self._bytes += scores.nbytes + truth.nbytes
        if self._bytes > weighting.MEMORY_LIMIT:
            self._refuse(
                f"it keeps every score, and one worker's have passed {weighting.MEMORY_LIMIT / 2**20:g} MiB. "
                "torchmetrics' AUROC with thresholds= needs no such memory"
            )
        return {}

    def _join(self) -> None:
        columns = zip(*to_device(self._batches, _CPU), strict=True)
        self._batches = [tuple(map(torch.cat, columns))] if self._batches else []  # type: ignore[list-item]

    def _value(self, sums: Mapping[str, torch.Tensor], collectives: Collectives) -> torch.Tensor | float:
        self._join()
        self._batches = [each for share in collectives.allgather_object(self._batches) for each in share]
        self._join()
        [(scores, truth)], self._batches, self._bytes = self._batches, [], 0
        if truth.ndim == 1:
            scores, truth = _one_against_rest(scores[truth >= 0].double(), truth[truth >= 0])
        if scores.isnan().any():
            return math.nan
        return torch.stack([_area(*each) for each in zip(scores.T, truth.T, strict=True)]).nanmean()


def _one_against_rest(scores: torch.Tensor, classes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Turn scores of exclusive classes into those of one yes-or-no label for each."""
    truth = classes[:, None] == torch.arange(scores.shape[1])
    if scores.shape[1] == 2:
        return scores.diff(), truth[:, 1:]
    are_probabilities = (scores >= 0).all() and ((scores.sum(1) - 1).abs() < SUM_TOLERANCE).all()
    return scores if are_probabilities else scores.softmax(1), truth


def _area(scores: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """Compute the chance that a positive row outscores a negative one, with a tie counting as a half."""
    positives, negatives = scores[truth], scores[~truth].sort().values
    below, up_to = (torch.searchsorted(negatives, positives, right=each).sum() for each in (False, True))
    return (below + up_to).double() / (2 * len(positives) * len(negatives))


NAMED_METRICS: Mapping[str, type[NamedMetric]] = {
    "accuracy": _Accuracy,
    "auc": _Auc,
    "f1": _F1,
    "mae": _Error,
    "mse": _Error,
    "rmse": _Error,
}
