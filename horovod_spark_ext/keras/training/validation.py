"""Validates on all ranks, with the result that one call on the whole validation set would give."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.keras import internals
from horovod_spark_ext.keras.configs import overrides, untraced
from horovod_spark_ext.keras.inputs import as_tensors
from horovod_spark_ext.keras.training.replicas import Replicas, flattened
from horovod_spark_ext.keras.training.steps import Batches, Steps, count_dtype, handling_losses, rows_in
from horovod_spark_ext.training.weighting import Term, WholeSetLoss, WholeSetMetrics

# The calls of compiled losses in one step. A graph must have their scales before it is traced.
_MAX_TERMS = 256


class Validation:
    """Runs the model's ``test_step`` on ``batches``. Every rank must make the same calls.

    Keras averages each batch's loss by its rows, and a function's single number by batches. Where that is not
    the whole set's value, a step also returns what that value needs, and ``finish`` gives it to the metric.
    """

    def __init__(self, replicas: Replicas, batches: Batches, *, averages_sums: bool) -> None:
        model = replicas.model
        self._model, self._collectives, self._replicas = model, replicas.collectives, replicas
        self._batches, self._averages_sums = batches, averages_sums
        # A test_step that is a tf.function has a graph of its own, whose tensors could not be returned.
        self._test_step = untraced(model, "test_step")
        is_custom = overrides(model, "test_step") or overrides(model, "compute_loss")
        self._scales = _LossScales(replicas) if is_custom else None
        self._steps = Steps(replicas, "test", batches.peek(), self._reporting_step)
        self._losses: list[WholeSetLoss] = []  # The total, and then each output's.
        self._functions: _FunctionMetrics | None = None
        self.begin()

    def begin(self) -> None:
        self._batches.rewind()
        self.steps_done, self.logs = 0, None
        if self._scales:
            self._scales.begin()
        self._logged = _LoggedLosses(self._replicas) if overrides(self._model, "test_step") else None

    @property
    def is_done(self) -> bool:
        return self.steps_done == self._batches.feed.steps

    def step(self) -> None:
        """Validate on the next batch. ``logs`` is then what this rank's latest real batch gave."""
        batch = self._batches.draw()
        self.steps_done += 1
        if is_filler := self._batches.feed.on_filler:
            with self._replicas.discarding_metric_updates():
                _, terms, pairs = self._steps(batch)
        else:
            self.logs, terms, pairs = self._steps(batch)
        if self._functions is None:
            with self._replicas.discarding_metric_updates():
                self._functions = _FunctionMetrics(_wrappers(self._model), pairs, self._collectives.size)
            self._losses = [] if self._scales else [WholeSetLoss() for _ in terms]
        if not is_filler:
            self._add([Term(*(x if x is None else float(x) for x in each)) for each in terms], rows_in(batch))
            self._functions.add(pairs, rows_in(batch))
        if self._logged and self.is_done:
            self._logged.close(lambda: self._steps(batch)[0])

    def run(self) -> dict[str, Any]:
        """Take the remaining steps, and return the logs for ``finish``."""
        while not self.is_done:
            self.step()
        return self._replicas.reduce_metrics(self.logs)

    def finish(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """The whole set's logs, from those of ``Replicas.reduce_metrics``. The metrics get them too."""
        self._batches.check_weights(self._collectives, has_seen_all=self.is_done)
        if self._scales and self.is_done and self._scales.update():
            self._model.reset_metrics()
            self._functions = None  # It holds the first run's rows.
            self.begin()
            logs = self.run()
        exact = self._functions.finish(self._collectives) if self._functions else []
        if self._logged and self.is_done:
            logged = self._logged.finish(self._collectives)
            logs = {**logs, **logged}
            # Keras reports its metrics in place of logs that have just their names.
            exact += [(each, logged[each.name]) for each in _means(self._model) if each.name in logged]
        if self._losses:
            values = [each.finish(self._collectives) for each in self._losses]
            exact += zip(internals.loss_metrics(self._model), values, strict=False)
        if not exact:
            return dict(logs)
        # Keras renames metrics in the logs, so their keys are found by seeing which results change.
        before = self._results_with([(metric, -math.inf) for metric, _ in exact])
        after = self._results_with(exact)
        changed = [name for name in after if not np.array_equal(after[name], before[name], equal_nan=True)]
        return {**logs, **{name: after[name] for name in changed if name in logs}}

    def _add(self, terms: Sequence[Term], rows: int) -> None:
        if self._logged:
            self._logged.add(self.logs, rows)
        if self._scales:
            self._scales.add(terms, rows)
        elif terms:
            *outputs, regularizers = terms
            weighted = [
                Term(value * (1 if weight is None else float(weight)), count)
                for (value, count), weight in zip(outputs, internals.loss_weights(self._model), strict=True)
            ]
            self._losses[0].add([*weighted, regularizers])
            for whole, term in zip(self._losses[1:], outputs, strict=True):
                whole.add([term, Term(0.0, 1.0)])  # An output whose labels are all ignored has the loss 0.

    def _results_with(self, values: Sequence[tuple[Any, float]]) -> dict[str, Any]:
        for metric, value in values:
            metric.total.assign(value)
            metric.count.assign(1)
        return flattened(self._model.get_metrics_result())

    def _reporting_step(self, data: Any) -> tuple[Any, list[tuple[Any, Any]], dict[int, tuple[Any, Any]]]:
        """Run ``test_step``. Returns its logs, its loss terms, and each function metric's arguments."""
        model, rows = self._model, ops.convert_to_tensor(rows_in(data))
        terms: list[tuple[Any, Any]] = []
        pairs: dict[int, tuple[Any, Any]] = {}

        def record_loss(loss: Any, value: Any, count: Any) -> Any:
            is_sum = loss.reduction == "sum" and not self._averages_sums
            if self._scales is None:
                terms.append((ops.mean(value), None if is_sum else rows if count is None else count))
            elif (is_sum or count is not None) and _is_in_graph_of(value, rows):
                terms.append((ops.mean(value), count))
                return self._scales.scaled(len(terms) - 1, value, count, rows)
            return value

        def weigh(inner: Any, values: Any, sample_weight: Any = None) -> Any:
            """A single number for a batch, such as its loss, counts as a mean over its rows."""
            is_single = sample_weight is None and _is_in_graph_of(values, rows) and values.shape == ()
            return inner(values, rows if is_single else sample_weight)

        def update(index: int, inner: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            if sample_weight is None and ops.is_tensor(y_true) and _is_in_graph_of(y_pred, rows):
                pairs[index] = y_true, y_pred
            return inner(y_true, y_pred, sample_weight)

        def hook(instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
            hooks.enter_context(internals.replaced(instance, name, partial(wrapper, getattr(instance, name))))

        def watch_metrics(build: Callable[..., Any] = lambda: None, *arguments: Any) -> None:
            build(*arguments)
            for index, metric in enumerate(_wrappers(model)):
                hook(metric, "update_state", partial(update, index))

        with ExitStack() as hooks:
            hooks.enter_context(handling_losses(model, record_loss))
            for metric in _means(model):
                hook(metric, "update_state", weigh)
            if (compiled := internals.compiled_metrics(model)) is not None and not compiled.built:
                hook(compiled, "build", watch_metrics)
            else:
                watch_metrics()
            logs = self._test_step(data)
        if self._scales:
            return logs, terms, pairs
        # Of several losses for one output, Keras uses only the first.
        if all(count is rows for _, count in terms) or len(terms) > len(keras.tree.flatten(data[1])):
            return logs, [], pairs
        regularizers = sum((ops.cast(ops.sum(each), terms[0][0].dtype) for each in model.losses), 0.0)
        return logs, [*terms, (regularizers, rows)], pairs


class _LossScales:
    """Scales each compiled loss that is not a mean over rows, so that its mean by rows is the whole set's.

    That holds whatever the user's code adds to the loss or multiplies it by. The scales depend on the counts
    of the whole set, so the first validation that has such a loss runs twice.
    """

    def __init__(self, replicas: Replicas) -> None:
        self._replicas, model = replicas, replicas.model
        # The set's rows for each unit of a term's count, or 0 while that is not known.
        self._scales = keras.Variable(np.zeros(_MAX_TERMS), dtype=count_dtype(model.dtype), trainable=False)

    def begin(self) -> None:
        self._totals = np.zeros((2, _MAX_TERMS))  # Each term's rows and count.

    def scaled(self, index: int, value: Any, count: Any, rows: Any) -> Any:
        """Scale one loss inside a step. A sum has no ``count``."""
        if index >= _MAX_TERMS:
            return value
        scale = self._scales[index]
        factor = scale * ops.cast(1 if count is None else count, scale.dtype) / ops.cast(rows, scale.dtype)
        return value * ops.cast(ops.where(scale > 0, factor, 1), value.dtype)

    def add(self, terms: Sequence[Term], rows: int) -> None:
        for index, term in enumerate(terms[:_MAX_TERMS]):
            self._totals[:, index] += rows, term.count or 0

    def update(self) -> bool:
        """Set the scales from a finished validation, and return whether they changed. Call on all ranks."""
        rows, counts = self._replicas.total(self._totals)
        scales = rows / np.where(counts, counts, 1)
        if np.allclose(scales, self._scales.numpy(), rtol=3e-7, atol=0):
            return False
        self._scales.assign(scales)
        return True


class _LoggedLosses:
    """Averages the losses that a custom step returns without a metric. Keras would report the last one."""

    def __init__(self, replicas: Replicas) -> None:
        self._model, self._replicas = replicas.model, replicas
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._latest: dict[str, float] = {}
        self._untracked: set[str] = set()
        self._rows = 0

    def add(self, logs: Any, rows: int) -> None:
        self._latest = _losses_in(logs)
        self._rows += rows
        for name, value in self._latest.items():
            self._sums[name] += value * rows

    def close(self, repeat_step: Callable[[], Any]) -> None:
        """Call it after this rank's last step, while the metrics hold its own state."""
        of_metrics = _losses_in(self._model.get_metrics_result())
        self._untracked = {name for name, value in self._latest.items() if value != of_metrics.get(name)}
        running = self._latest.keys() - self._untracked
        if self._untracked:
            # A value that is made from metrics, such as a mean under another name, is NaN if they are.
            with self._replicas.discarding_metric_updates():
                for variable in self._replicas.metric_variables():
                    if keras.backend.is_float_dtype(variable.dtype):
                        variable.assign(np.full(variable.shape, np.nan))
                running |= {name for name, value in _losses_in(repeat_step()).items() if math.isnan(value)}
        self._sums.update({name: self._latest[name] * self._rows for name in running & self._latest.keys()})

    def finish(self, collectives: Collectives) -> dict[str, float]:
        """The mean over rows of each. All ranks must call it."""
        untracked, sums, rows = zip(
            *collectives.allgather_object((self._untracked, self._sums, self._rows)), strict=True
        )
        return {
            name: sum(each[name] for each in sums) / sum(rows) for name in sorted(set().union(*untracked))
        }


class _FunctionMetrics:
    """Computes on the whole set each metric that is a function of a whole batch, such as RMSE."""

    def __init__(self, wrappers: Sequence[Any], first: Mapping[int, tuple[Any, Any]], workers: int) -> None:
        self._metrics = {i: wrappers[i] for i in sorted(first) if not _is_by_rows(wrappers[i], *first[i])}
        functions = {}
        for position, metric in enumerate(self._metrics.values()):
            name = repr(metric.name) + " " * position  # Two outputs may have metrics of one name.
            functions[name] = partial(_value_of, metric, 2 * position)
        self._whole_set = WholeSetMetrics(functions, workers, remedy="a keras.metrics.Metric")

    def add(self, pairs: Mapping[int, tuple[Any, Any]], rows: int) -> None:
        self._whole_set.add([ops.convert_to_numpy(x) for index in self._metrics for x in pairs[index]], rows)

    def finish(self, collectives: Collectives) -> list[tuple[Any, float]]:
        return list(zip(self._metrics.values(), self._whole_set.finish(collectives).values(), strict=True))


def _losses_in(logs: Any) -> dict[str, float]:
    names = [name for name in logs if name.endswith("loss")] if isinstance(logs, Mapping) else []
    values = flattened({name: logs[name] for name in names if logs[name] is not None})
    return {name: float(value) for name, value in values.items() if not value.ndim}


def _means(model: Any) -> list[Any]:
    return [each for each in model.metrics if type(each) is keras.metrics.Mean]


def _wrappers(model: Any) -> list[Any]:
    compiled = internals.compiled_metrics(model)
    metrics = [each for outer in model.metrics for each in (outer.metrics if outer is compiled else [outer])]
    return [each for each in metrics if type(each) is keras.metrics.MeanMetricWrapper]


def _is_in_graph_of(tensor: Any, own: Any) -> bool:
    """Whether ``tensor`` is a tensor of the same graph as ``own``, or both are eager."""
    return bool(ops.is_tensor(tensor)) and getattr(tensor, "graph", None) is getattr(own, "graph", None)


def _is_by_rows(metric: Any, y_true: Any, y_pred: Any) -> bool:
    """Whether the function gives a value for each row. The metric then counts rows."""
    for rows in (2, 3):
        metric.reset_state()
        try:
            metric.update_state(*(ops.take(each, [0] * rows, axis=0) for each in (y_true, y_pred)))
        except Exception:  # Only a function of the whole batch can object to rows that are all alike.
            return False
        if not math.isclose(float(metric.count.numpy()), rows):
            return False
    return True


def _value_of(metric: Any, position: int, *arrays: Any) -> float:
    metric.reset_state()
    metric.update_state(*as_tensors(arrays[position : position + 2]))
    return float(metric.result())
