"""What each worker of ``LightningModel.evaluate`` runs."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from horovod_spark_ext.lightning.ledger import is_number
from horovod_spark_ext.lightning.lockstep import ReducingTrainer
from horovod_spark_ext.lightning.packages import derived
from horovod_spark_ext.lightning.setting import MetricCallbacks, lightning_worker, module_of
from horovod_spark_ext.lightning.strategy import CollectiveStrategy
from horovod_spark_ext.torch.bundle import Bundle
from horovod_spark_ext.torch.inputs import Inputs
from horovod_spark_ext.torch.objective import Targets
from horovod_spark_ext.training.fit_state import FitState
from horovod_spark_ext.training.job import Job, Outcome

if TYPE_CHECKING:
    from pytorch_lightning import Callback as _Callback
else:
    _Callback = object


@dataclass(frozen=True)
class LightningEvaluator:
    package: str
    parts: Bundle
    plain: tuple[Inputs, Targets] | None
    arguments: Mapping[str, Any]

    def __call__(self, job: Job) -> Outcome:
        package = self.package
        with lightning_worker(job, package) as worker, ExitStack() as stack:
            parts = self.parts.open()
            module = module_of(worker, package, parts, self.plain)
            # Imported after the user's module, so that its base class comes from the package in use.
            from horovod_spark_ext.lightning.feeding import FixedSteps

            fit_state = FitState(job, worker.context, None)
            data = derived(FixedSteps, package, "LightningDataModule")(job, fit_state, lambda trainer: None)
            stack.callback(data.teardown, "validate")
            own = MetricCallbacks(worker, package, module, parts["metrics"], data.on_filler)
            strategy = derived(CollectiveStrategy, package, "strategies.ParallelStrategy")
            trainer = derived(ReducingTrainer, package, "Trainer")(
                strategy=strategy(worker.collectives, worker.device, package),
                callbacks=[derived(_KeepsWeights, package, "Callback")(module), *own.callbacks],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                inference_mode=False,  # As in a fit.
                use_distributed_sampler=False,
                **self.arguments,
            )
            with own.attached(trainer):
                trainer.validate(module, datamodule=data, verbose=False)
            logged = {name: float(each) for name, each in trainer.callback_metrics.items() if is_number(each)}
        if not logged:
            raise ValueError(
                f"evaluate returns what validation logs, and {type(module).__name__} logged no number. Call "
                "self.log in its validation_step."
            )
        return Outcome(None, {_bare(name, logged): value for name, value in logged.items()})


class _KeepsWeights(_Callback):
    """A module's ``setup`` may build its layers anew."""

    def __init__(self, module: Any) -> None:
        self._state = copy.deepcopy(module.state_dict())

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        module.load_state_dict(self._state, strict=False)
        self._state.clear()


def _bare(name: str, logged: dict[str, float]) -> str:
    """``val_loss`` is ``loss``, as in the other frameworks, unless that name is taken."""
    bare = re.sub(r"^val[_/](?=.)", "", name)
    others = (each for each in logged if each != name)
    return name if any(each in (bare, f"val_{bare}", f"val/{bare}") for each in others) else bare
