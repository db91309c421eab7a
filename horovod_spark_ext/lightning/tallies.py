"""A plain module's loss and metrics over the rows of all ranks, as ``torch.TorchEstimator`` has them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from horovod_spark_ext.lightning.legacy import PlainModule
from horovod_spark_ext.torch.inputs import float_type
from horovod_spark_ext.torch.objective import Evaluation
from horovod_spark_ext.torch.tally import VALIDATION_PREFIX, Tally
from horovod_spark_ext.torch.worker import Worker
from horovod_spark_ext.training.weighting import Weighting

if TYPE_CHECKING:
    from pytorch_lightning import Callback as _Callback
else:
    _Callback = object


class Tallies(_Callback):
    """Logs them at the end of each phase, before the user's callbacks. It leaves other modules alone.

    Args:
        worker: This rank.
        module: The LightningModule of the fit or the evaluation.
        metrics: The result of ``metric_groups``.
        on_filler: Says whether the validation batch is a stand-in.
        then: Reduces what has been logged.
    """

    is_internal = True

    def __init__(
        self,
        worker: Worker,
        module: Any,
        metrics: Sequence[Sequence[Any]],
        on_filler: Callable[[], bool],
        then: Callable[[], None],
    ) -> None:
        self.weighting = Weighting.of(worker.job, worker.collectives)
        self._collectives, self._on_filler, self._then = worker.collectives, on_filler, then
        self._module = module if isinstance(module, PlainModule) else None
        labels = () if self._module is None else self._module.objective.targets.columns
        self._training = Tally(metrics, labels, worker.device)
        self._validation = Tally(metrics, labels, worker.device, worker.context.size)

    @contextmanager
    def attached(self) -> Iterator[None]:
        if self._module is None:
            yield
            return
        self._module.tallies = self
        try:
            yield
        finally:
            del self._module.tallies

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of the module, for weight averaging say, counts in nothing."""

    def add(self, result: Evaluation, rows: int, *, training: bool) -> None:
        tally = self._training if training else self._validation
        tally.add(
            result.terms, result.outputs, result.labels, 0 if not training and self._on_filler() else rows
        )

    def epoch_state(self) -> dict[str, Any]:
        return self._training.state()

    def load_epoch_state(self, state: dict[str, Any]) -> None:
        self._training.load(state)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._log(self._training, lambda name: "train_loss" if name == "loss" else name)

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._log(self._validation, lambda name: VALIDATION_PREFIX + name)

    def _log(self, tally: Tally, named: Callable[[str], str]) -> None:
        if self._module is not None:
            dtype = torch.promote_types(float_type(self._module), torch.float32)
            for name, value in tally.finish(self._collectives).items():
                self._module.log(named(name), torch.tensor(value, dtype=dtype))
            self._then()
