"""Readies a worker's process and module for a Lightning Trainer."""

from __future__ import annotations

import logging
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from horovod_spark_ext.lightning import legacy, version1
from horovod_spark_ext.lightning.lockstep import Lockstep
from horovod_spark_ext.lightning.monitoring import ValidationWeights
from horovod_spark_ext.lightning.outputs import ValidationOutputs
from horovod_spark_ext.lightning.packages import derived, find
from horovod_spark_ext.lightning.tallies import Tallies
from horovod_spark_ext.torch.inputs import Inputs
from horovod_spark_ext.torch.objective import Objective, Targets
from horovod_spark_ext.torch.worker import Worker, start_worker
from horovod_spark_ext.training.job import Job

T = TypeVar("T")

# Advice that does not hold here: metrics are always reduced, and epochs are logged whatever their length.
_NEEDLESS = (
    r"It is recommended to use `self\.log\(",
    r"The number of training batches \(\d+\) is smaller than the logging interval",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"GPU available but not used",
)
_ROUTINE = re.compile(r"[GTH]PU available|. Tip:|Restor(ing|ed) |`Trainer[.(]|Trainer already configured")
_NOTICE_LOGGERS = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")


@contextmanager
def lightning_worker(job: Job, package: str) -> Iterator[Worker]:
    with start_worker(job) as worker, _quiet(job.verbose):
        if not worker.context.in_driver:
            _keep_tensorflow_out()
            # Lightning read the rank as it was imported, which may have been in a template.
            find(package, "utilities.rank_zero_only").rank = worker.context.rank
        yield worker


def module_of(
    worker: Worker, package: str, parts: Mapping[str, Any], plain: tuple[Inputs, Targets] | None
) -> Any:
    """The LightningModule in ``parts``, or one around the plain module there."""
    if plain is None:
        if worker.job.by_position and isinstance(parts["model"], legacy.PlainModule):
            objective = parts["model"].objective
            objective.inputs = replace(objective.inputs, matches_names=False)
        return parts["model"]
    return legacy.wrap(package, Objective.of(parts, *plain, worker.device), parts["optimizer"])


class MetricCallbacks:
    """Our callbacks that make a fit's or an evaluation's metrics those of one process. They run in order."""

    def __init__(
        self,
        worker: Worker,
        package: str,
        module: Any,
        metrics: Sequence[Sequence[Any]],
        on_filler: Callable[[], bool],
    ) -> None:
        def callback(mixin: type[T]) -> type[T]:
            return derived(mixin, package, "Callback")

        self._module = module
        self.lockstep = callback(Lockstep)(worker, package, on_filler)
        self.tallies = callback(Tallies)(worker, module, metrics, on_filler, self.lockstep.reduce_epoch)
        self.old_hooks = callback(version1.EpochEnds)(worker, module, on_filler, self.lockstep.reduce_epoch)
        # Lightning spends time on each callback at each hook of a step, so those with no work stay out.
        others = [
            (callback(ValidationWeights)(worker, on_filler), worker.job.sample_weight_col is not None),
            (self.tallies, isinstance(module, legacy.PlainModule)),
            (callback(ValidationOutputs)(worker, on_filler), worker.collectives.size > 1),
            (self.old_hooks, bool(version1.epoch_ends(module))),
        ]
        self.callbacks = [self.lockstep, *(each for each, has_work in others if has_work)]

    @contextmanager
    def attached(self, trainer: Any) -> Iterator[None]:
        with self.lockstep.attached(trainer, self._module), self.tallies.attached(), self.old_hooks.hidden():
            yield


def _keep_tensorflow_out() -> None:
    """TensorBoard spends seconds on importing TensorFlow, if installed, unless it finds this name."""
    if "tensorflow" not in sys.modules:
        sys.modules.setdefault("tensorboard.compat.notf", types.ModuleType("tensorboard.compat.notf"))


@contextmanager
def _quiet(verbose: int) -> Iterator[None]:
    """Without Lightning's routine notices. Those that a callback was asked for stay."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or (verbose > 0 and not _ROUTINE.match(record.getMessage()))

    with ExitStack() as filters:
        for logger in (logging.getLogger(f"{name}.utilities.rank_zero") for name in _NOTICE_LOGGERS):
            logger.addFilter(is_shown)
            filters.callback(logger.removeFilter, is_shown)
        filters.enter_context(warnings.catch_warnings())
        for message in _NEEDLESS:
            warnings.filterwarnings("ignore", message)
        yield
