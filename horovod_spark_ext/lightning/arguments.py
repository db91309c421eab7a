"""Checks ``trainer_args`` on the driver, and translates those of Lightning 1."""

from __future__ import annotations

import difflib
import inspect
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

from horovod_spark_ext.lightning.packages import find
from horovod_spark_ext.lightning.version1 import deprecated
from horovod_spark_ext.spark_ml import checks

# These arguments of Lightning 1 are implemented by our own code, so the Trainer never sees them.
_TRANSLATED = ("checkpoint_callback", "stochastic_weight_avg", "terminate_on_nan")
_SET_BY_ESTIMATOR = "the estimator places one worker on each device; see num_proc and use_gpu"
_REMOVED = "Lightning 2 does not have it"
_WITHOUT_EFFECT = {
    **dict.fromkeys(("accelerator", "devices", "gpus", "num_nodes", "strategy"), _SET_BY_ESTIMATOR),
    **dict.fromkeys(("progress_bar_refresh_rate", "weights_summary", "flush_logs_every_n_steps"), _REMOVED),
}


def effective_arguments(arguments: Mapping[str, Any], package: str) -> dict[str, Any]:
    """Reduce the arguments to those that a worker acts on. ``callbacks`` has any checkpoint callback."""
    kept = {name: value for name, value in arguments.items() if name not in _WITHOUT_EFFECT}
    if isinstance(is_wanted := kept.pop("checkpoint_callback", None), bool):
        kept.setdefault("enable_checkpointing", is_wanted)  # Its name since Lightning 1.5.
    plugins = checks.list_of()("plugins", kept.pop("plugins", None) or [])
    others = [each for each in plugins if not isinstance(each, find(package, "plugins.TorchSyncBatchNorm"))]
    kept["sync_batchnorm"] = bool(kept.get("sync_batchnorm")) or len(others) < len(plugins)
    return kept | ({"plugins": others} if others else {})


def check_trainer_args(arguments: Mapping[str, Any], package: str) -> None:
    known = [*inspect.signature(find(package, "Trainer")).parameters, *_TRANSLATED]
    for name in arguments:
        if name in _WITHOUT_EFFECT:
            warnings.warn(f"trainer_args[{name!r}] has no effect: {_WITHOUT_EFFECT[name]}.", stacklevel=2)
        elif name not in known:
            similar = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {similar[0]!r}?" if similar else ""
            raise ValueError(f"trainer_args has {name!r}, which Lightning's Trainer does not take.{hint}")
    if arguments.get("overfit_batches"):
        raise ValueError(
            "trainer_args['overfit_batches'] cannot repeat the same batches, because the stream of rows goes "
            "on from epoch to epoch. Leave it out, and fit a small frame such as df.limit(100)."
        )
    tuners = tuple(find(package, f"callbacks.{name}") for name in ("LearningRateFinder", "BatchSizeFinder"))
    for callback in arguments["callbacks"]:
        if isinstance(callback, tuners):
            raise ValueError(
                f"callbacks has a {type(callback).__name__}, whose trial steps would count as the run's "
                "epochs and average no gradients. Run Lightning's Tuner on a local sample before fit."
            )
    if arguments.get("stochastic_weight_avg"):
        deprecated("stochastic_weight_avg", "Pass a StochasticWeightAveraging callback.")
    if arguments.get("terminate_on_nan"):
        deprecated(
            "terminate_on_nan", "It still works; EarlyStopping(check_finite=True) is the way in Lightning 2."
        )
    if arguments.get("max_epochs") is not None:
        checks.positive("trainer_args['max_epochs']", arguments["max_epochs"])
    if not isinstance(arguments.get("val_check_interval") or 1, numbers.Real):
        raise ValueError(
            "trainer_args['val_check_interval'] must count steps, not time: the workers' clocks would start "
            "validation at different steps."
        )
