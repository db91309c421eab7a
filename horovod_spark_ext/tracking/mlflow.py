"""A fit's parameters and epoch metrics in the MLflow run that is active."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from horovod_spark_ext.tracking.tracker import Epochs

RUN_TAG = "horovod_spark_ext.run_id"
# MLflow refuses a second value for a parameter, and the program may log `epochs` or `optimizer` itself.
_PREFIX = "estimator."
_REFUSED_IN_NAME = re.compile(r"[^\w\-. /]|^[./]|/$|(?<=/)[./]")
_MOST_CHARACTERS = 500


class MlflowTracker:
    """A second run of ours under one MLflow run gets a child, so that their curves stay apart."""

    name = "MLflow"

    def __init__(self, client: Any, parent: Any, run_id: str, params: Mapping[str, Any]) -> None:
        self._client, self._parent, self._run_id = client, parent, run_id
        self._params = dict(_flattened(params))
        self._target: str = parent.run_id

    @classmethod
    def of_active_run(cls, run_id: str, params: Mapping[str, Any]) -> MlflowTracker | None:
        """None if the calling thread has no active run. MLflow is never imported for the asking."""
        mlflow = sys.modules.get("mlflow")
        active = mlflow.active_run() if mlflow is not None and hasattr(mlflow, "active_run") else None
        if mlflow is None or active is None:
            return None
        return cls(mlflow.MlflowClient(), active.info, run_id, params)

    def begin(self) -> None:
        from mlflow.entities import Param, RunTag

        found = self._client.get_run(self._target).data
        if found.tags.get(RUN_TAG, self._run_id) != self._run_id:
            tags = {"mlflow.parentRunId": self._parent.run_id}
            child = self._client.create_run(self._parent.experiment_id, tags=tags, run_name=self._run_id)
            self._target, found = child.info.run_id, child.data
        named = {_name(_PREFIX + name): value[:_MOST_CHARACTERS] for name, value in self._params.items()}
        params = [Param(name, value) for name, value in named.items() if name not in found.params]
        self._client.log_batch(self._target, params=params, tags=[RunTag(RUN_TAG, self._run_id)])
        # An interrupted fit reports its earlier epochs again.
        names = [name for name in found.metrics if RUN_TAG in found.tags]
        histories = (self._client.get_metric_history(self._target, name) for name in names)
        self._logged = {(each.key, each.step) for history in histories for each in history}

    def add(self, epochs: Epochs) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(_name(name), value, now, int(epoch["epoch"]))
            for epoch in epochs
            for name, value in epoch.items()
            if name != "epoch" and (_name(name), epoch["epoch"]) not in self._logged
        ]
        self._client.log_batch(self._target, metrics=metrics)

    def end(self, *, has_failed: bool) -> None:
        if self._target != self._parent.run_id:
            self._client.set_terminated(self._target, "FAILED" if has_failed else "FINISHED")


def _name(text: str) -> str:
    return _REFUSED_IN_NAME.sub("_", text)[:250]


def _flattened(params: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in params.items():
        if value is None or (isinstance(value, list | tuple) and not value):
            continue
        yield name, str(_described(value))
        for key, setting in _settings(value).items():
            if isinstance(setting, int | float):  # Text might be a secret.
                yield f"{name}.{key}", str(setting)


def _described(value: Any) -> Any:
    """Plain values as they are. Any other object by its name, since its repr may hold anything."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {key: _described(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_described(each) for each in value]
    return getattr(value, "__name__", type(value).__name__)


def _settings(value: Any) -> Mapping[str, Any]:
    """Those of a torch or Keras optimizer, or a LightningModule's hyperparameters."""
    if hasattr(value, "apply_gradients"):
        return dict(value.get_config())
    found = next(iter(getattr(value, "param_groups", ())), None) or getattr(value, "hparams", None)
    return found if isinstance(found, Mapping) else {}
