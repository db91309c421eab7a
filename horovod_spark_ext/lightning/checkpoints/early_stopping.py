"""Applies the estimator's ``monitor`` and ``patience`` to a Trainer, and keeps the best epoch's weights."""

from __future__ import annotations

from typing import Any

from horovod_spark_ext.torch.checkpoints.state_store import StateStore
from horovod_spark_ext.torch.checkpoints.tensor_parts import frozen_keys
from horovod_spark_ext.torch.optimizers import OtherParameters
from horovod_spark_ext.training.fit_state import FitState

_BEST, _WEIGHTS = "best", "state_dict"
# These replace the weights when training ends. The second also validates other weights than it trains.
_AVERAGING = ("StochasticWeightAveraging", "WeightAveraging")


class BestWeights:
    """Follows ``fit_state.best`` in the run's checkpoints. All ranks must make the same calls."""

    def __init__(self, states: StateStore, fit_state: FitState) -> None:
        self._states, self._fit_state = states, fit_state
        if fit_state.best is None:
            states.forget(_BEST)
        elif _BEST not in states.kept and not fit_state.is_best:
            raise fit_state.lost_best_error()

    def begin(self, trainer: Any) -> None:
        """Call it once the module is restored. A checkpoint's plain copy has no weights but its own."""
        if _BEST not in self._states.kept:
            self.end_epoch(trainer)

    def end_epoch(self, trainer: Any) -> None:
        """Keep the module's weights if the epoch that has just ended is the best."""
        if self._fit_state.is_best:
            module = trainer.lightning_module
            frozen = {(_WEIGHTS, key) for key in frozen_keys(module, trainer.optimizers)}
            state = {_WEIGHTS: module.state_dict()}
            if (others := OtherParameters(module, trainer.optimizers)).tensors:
                state[others.KEY] = others.state_dict()
            self._states.keep(_BEST, state, frozen=frozen, replicated=[_WEIGHTS])

    def restore(self, module: Any) -> None:
        """Give the module the best epoch's weights, if there is one."""
        if self._fit_state.best is not None and not self._fit_state.is_best:
            self._states.wait()
            self._states.load_module(module, self._states.kept[_BEST][_WEIGHTS], strict=module.strict_loading)
            if (others := self._states.kept[_BEST].get(OtherParameters.KEY)) is not None:
                OtherParameters(module, module.trainer.optimizers).load_state_dict(self._states.load(others))


def check_trainer(trainer: Any) -> None:
    """Refuse the settings under which an epoch's last weights are not those that its metrics describe."""
    for callback in trainer.callbacks:
        if any(base.__name__ in _AVERAGING for base in type(callback).__mro__):
            raise ValueError(
                f"{type(callback).__name__} chooses the weights that fit returns, and so do monitor and "
                "patience. Leave those out, and use Lightning's EarlyStopping and ModelCheckpoint."
            )
    if not isinstance(trainer.val_check_interval, float) or trainer.val_check_interval != 1:
        raise ValueError(
            "monitor and patience compare the ends of epochs, but trainer_args['val_check_interval'] "
            "validates inside them. Leave it out, and shorten the epochs with train_steps_per_epoch."
        )


def epoch_conditions(trainer: Any, steps: int) -> dict[str, bool]:
    """Give ``FitState.end_epoch`` its keywords for the epoch that is ending, after that many ``steps``."""
    epochs = trainer.current_epoch + 1
    return {
        "may_stop": epochs >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0),
        "skipped_validation": trainer.enable_validation
        and epochs % (trainer.check_val_every_n_epoch or 1) > 0,
        "is_cut_short": 0 < trainer.max_steps <= trainer.global_step and steps < trainer.num_training_batches,
    }
