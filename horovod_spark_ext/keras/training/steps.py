"""The parts of one step: the batch that is drawn, the compiled function, and the weighting of its losses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import keras
from keras import ops

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.keras.configs import untraced
from horovod_spark_ext.keras.datamodule import Datasets
from horovod_spark_ext.keras.inputs import as_array, as_tensors
from horovod_spark_ext.keras.internals import intercepting_losses, mask_of, replaced
from horovod_spark_ext.keras.optimizers import averaged_optimizers
from horovod_spark_ext.keras.training.replicas import Replicas
from horovod_spark_ext.training.classes import weight_source
from horovod_spark_ext.training.feed import Feed
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.shares import Piece, Share, Shares, row_count
from horovod_spark_ext.training.weighting import Weighting, check_sample_weights

# A transformation that drops rows can give validation batches of every size.
_MAX_TRACES = 6
# A loss with no reduction is a vector, and its gradient is that of its sum.
_SUMS = ("sum", "none", None)


class Batches:
    """A feed's batches as tensors, whether the data module gave tuples or columns."""

    def __init__(self, feed: Feed, datasets: Datasets, job: Job) -> None:
        self.feed, self._datasets, self._weight_col = feed, datasets, job.sample_weight_col
        self._has_labels = bool(job.label_cols)
        self._extremes: list[float] = []  # The least and the greatest sample weight that has been drawn.

    def peek(self) -> Any:
        return as_tensors(self._next())

    def draw(self) -> Any:
        batch = self._next()
        self.feed.draw()
        return self._as_data(batch)

    def _as_data(self, batch: tuple[Any, ...]) -> Any:
        for values in (as_array(each) for each in keras.tree.flatten(batch[2:]) if each is not None):
            least, greatest = self._extremes or (0.0, 0.0)
            self._extremes = [min(least, float(values.min())), max(greatest, float(values.max()))]
        # Keras's fit gives a step inputs that have no labels as they are, unless they are a sequence.
        is_bare = not self._has_labels and len(batch) == 1 and not isinstance(batch[0], tuple | list)
        return as_tensors(batch[0] if is_bare else batch)

    def check_weights(self, collectives: Collectives, *, has_seen_all: bool) -> None:
        """Refuse sample weights that are negative, or all 0. Every rank must call it."""
        extremes = [each for of_rank in collectives.allgather_object(self._extremes) for each in of_rank]
        check_sample_weights(self._weight_col or "sample_weight", extremes, has_seen_all=has_seen_all)

    def require_weights(self) -> None:
        """Refuse a data module that leaves out the weights that the user has named."""
        if self._weight_col is not None and (*self._next(), None, None)[2] is None:
            raise ValueError(
                f"{weight_source(self._weight_col)} would have no effect: the data module's batches "
                "have no weights. Yield (x, y, sample_weight), or leave it out."
            )

    def close(self) -> None:
        """Drop the feed. Its tf.data threads would otherwise live until the model is collected."""
        del self.feed

    def rewind(self) -> None:
        """Skip the rest of a validation that was cut short, so that the next one starts at its beginning."""
        while self.feed.drawn % self.feed.steps:
            self.draw()

    def _next(self) -> tuple[Any, ...]:
        with self._own_errors():
            return self._laid_out(self.feed.peek())

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        """Raise the loader's error, in place of what tf.data has made of it."""
        try:
            yield
        except Exception:
            if self._datasets.error is None:
                raise
            raise self._datasets.error from None

    def _laid_out(self, batch: Any) -> tuple[Any, ...]:
        if isinstance(batch, Mapping) or hasattr(batch, "_asdict"):
            return self._datasets.layout(batch if isinstance(batch, Mapping) else batch._asdict())
        return tuple(batch) if self._has_labels or isinstance(batch, tuple | list) else (batch,)


class TrainingBatches(Batches):
    """Adds each step's ``Share``. All ranks must make the same calls, and ``peek`` gives only a sample."""

    def __init__(self, feed: Feed, datasets: Datasets, job: Job, collectives: Collectives) -> None:
        super().__init__(feed, datasets, job)
        self.shares, self._sample = Shares(job, collectives), cast(tuple[Any, ...], ())

    def send_ahead(self, replicas: Replicas) -> None:
        """Have each batch laid out and copied to the GPU during the step before it."""
        self.feed.deliver = lambda batches: replicas.sent_ahead(map(self._laid_out, batches))

    def draw_share(self, *, is_kept: bool) -> Share:
        """Take the next step. ``is_kept`` says that ``upcoming`` may be called before it is run."""
        with self._own_errors():
            item = self.feed.draw()
        share = self.shares.of(self.shares.kept(item) if is_kept else item)
        return share.with_batch(self._as_data(self._laid_out(share.batch))) if share.piece_count else share

    def upcoming(self, steps: int) -> Iterator[Piece]:
        """Look at this rank's own pieces of the next ``steps``."""
        with self._own_errors():
            for item in filter(row_count, self.shares.upcoming(self.feed, steps)):
                rows = row_count(data := self._as_data(self._laid_out(item)))
                yield from Share(
                    data, rows, piece_count=-(-rows // (self.shares.piece_rows or rows))
                ).pieces()

    def _next(self) -> tuple[Any, ...]:
        if not self._sample:
            with self._own_errors():
                self._sample = self._laid_out(self.shares.sample(self.feed))
        return self._sample


class Steps:
    """Keras's own compiled ``train_step`` or ``test_step``, as a function of one batch."""

    def __init__(self, replicas: Replicas, phase: str, first: Any, step: Any = None) -> None:
        """``step`` is compiled in place of the model's, if it is given.

        If the ``first`` batch has several labels, this compiles once for each batch size. Keras weights each
        output's loss by the batch's static size, which a graph for several sizes lacks.
        """
        self._replicas, self._model, self._phase = replicas, replicas.model, phase
        # A tf.function of the user's may ask for XLA, which cannot hold an op that runs between processes.
        self._step = step or (untraced if replicas.size > 1 else getattr)(self._model, f"{phase}_step")
        is_tensorflow = keras.config.backend() == "tensorflow"
        self._by_size = len(keras.tree.flatten(first[1:2])) > 1 and is_tensorflow
        # Only a graph hides its collective operations. On torch, a step may compute for any time.
        self._time_limit = replicas.collectives.time_limit if is_tensorflow else nullcontext
        self._functions = {} if self._by_size else {None: self._compile()}

    def __call__(self, data: Any) -> Any:
        rows = keras.tree.flatten(data)[0].shape[0] if self._by_size else None
        if rows not in self._functions:
            # All ranks must train in a graph or none, so only validation may fall back on eager steps.
            if self._phase == "test" and len(self._functions) == _MAX_TRACES:
                return self._step(data)
            self._functions[rows] = self._compile()
        with self._time_limit():
            return self._functions[rows]([data])

    def _compile(self) -> Any:
        model, name = self._model, f"{self._phase}_function"
        with replaced(model, f"{self._phase}_step", self._step), replaced(model, name, None):
            getattr(model, f"make_{name}")(force=True)
            return getattr(model, name)


class TrainSteps(Steps):
    """Weights a rank's losses and gradients, so that all ranks take the step that one process would.

    Keras weights a batch's loss by its rows in every metric, so the gradients are weighted by rows too. That
    is also right for regularizers and custom losses. A compiled loss that is a sum, or a mean over something
    else, is corrected so that its mean by rows is the whole batch's loss.
    """

    _always_weighs = False

    def __init__(self, replicas: Replicas, weighting: Weighting, first: Any) -> None:
        super().__init__(replicas, "train", first)
        self._weighting, model = weighting, replicas.model
        self._share: Any = 1.0  # This rank's rows, as a multiple of the mean over ranks.
        self._is_real: Any = 1.0  # It is 0 for a filler, whose share is 1 because losses are divided by that.
        self._weighs = weighting.rows_may_differ or self._always_weighs
        if self._weighs:
            dtype = count_dtype(model.dtype)
            self._share, self._is_real = (keras.Variable(1.0, dtype=dtype, trainable=False) for _ in range(2))
        self._is_summed = sums_loss(model.loss)
        self._has_seen_losses = self._is_applying = False
        for optimizer in averaged_optimizers(model) if replicas.size > 1 else ():
            optimizer.apply = functools.partial(self._apply, optimizer.apply)

    def train(self, share: Share, later: Iterable[Piece], place: int, steps: int) -> Any:
        """Take the step at ``place``, from 0, of an update's ``steps``. Returns its logs, if it has rows.

        ``later`` has this rank's pieces of the update's later steps.
        """
        if not share.piece_count:
            return None
        if self._replicas.size == 1:
            return self(share.batch)
        if self._weighs:
            self._weigh(self._row_factor(share))
        self._has_seen_losses = False
        with self._measuring(share.rows):
            return self(share.batch)

    def _row_factor(self, share: Share) -> float:
        if share.by_rank:
            return share.rows * len(share.by_rank) / sum(share.by_rank)
        if not self._weighting.rows_may_differ:
            return 1.0
        return float(self._weighting.factors(ops.convert_to_tensor([share.rows], self._share.dtype))[0])

    def _weigh(self, factor: float) -> None:
        self._share.assign(factor or 1.0)
        self._is_real.assign(float(factor > 0))

    @contextmanager
    def _measuring(self, rows: int) -> Iterator[None]:
        """Correct the losses, and leave a filler out of the metrics. A graph traced here keeps the hook."""
        with (
            nullcontext() if rows else self._replicas.discarding_metric_updates(),
            handling_losses(self._model, self._corrected),
        ):
            yield

    @property
    def _hides_sum(self) -> bool:
        """Whether the model's own code calls a summed loss, so that ``_corrected`` never sees it."""
        return self._is_summed and not self._has_seen_losses

    def _factor(self) -> Any:
        """Return what this rank's gradients are multiplied by."""
        share, is_real = (each.value if self._weighs else each for each in (self._share, self._is_real))
        return (float(self._weighting.sum_factor) if self._hides_sum else share) * is_real

    def _count_factor(self, count: Any) -> Any:
        own = ops.reshape(count, [1]) * ops.cast(self._is_real, count.dtype)
        return self._weighting.factors(own)[0]

    def _apply(self, apply: Any, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
        """Hand an optimizer the mean gradient, so that it clips and scales what one process would."""
        variables = list(
            self._model.trainable_variables if trainable_variables is None else trainable_variables
        )
        if len(variables) != len(grads):
            raise ValueError("Pass the variables to optimizer.apply along with their gradients.")
        if self._is_applying:  # A model may keep the optimizer that another of its optimizers wraps.
            return apply(grads, variables)
        means = self._replicas.average_gradients(list(grads), variables, self._factor())
        self._is_applying = True
        try:
            return apply(means, variables)
        finally:
            self._is_applying = False

    def _corrected(self, loss: Any, value: Any, count: Any) -> Any:
        self._has_seen_losses = True
        share = ops.cast(self._share, value.dtype)
        if loss.reduction in _SUMS:
            # The logs show the whole batch's sum, whatever the rate. Of a vector, Keras shows the mean.
            shows_mean = len(value.shape) or self._weighting.averages_sums
            shown = value if shows_mean else value * self._replicas.size / share
            trained = value * self._weighting.sum_factor / share
            return ops.stop_gradient(shown) + (trained - ops.stop_gradient(trained))
        if count is None:
            return value
        return value * (ops.cast(self._count_factor(count), value.dtype) / share)


def sums_loss(losses: Any) -> bool:
    """Whether ``losses``, as given to ``compile``, are all sums over rows."""
    given = [each for each in keras.tree.flatten(losses) if each is not None]
    return bool(given) and all(isinstance(each, keras.Loss) and each.reduction in _SUMS for each in given)


def rows_in(data: Any) -> Any:
    """A batch's rows: a number, or in a graph a tensor."""
    return ops.shape(next(each for each in keras.tree.flatten(data) if each is not None))[0]


def count_dtype(dtype: Any) -> str:
    return "float64" if keras.backend.standardize_dtype(dtype) == "float64" else "float32"


@contextmanager
def handling_losses(model: Any, handle: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """Within the block, each compiled loss's value is replaced by ``handle(loss, value, count)``."""

    def intercept(call_loss: Any, loss: Any, y_true: Any, y_pred: Any, weights: Any, *rest: Any) -> Any:
        call, unreduced = loss.call, []

        def record(*args: Any, **kwargs: Any) -> Any:
            unreduced.append(call(*args, **kwargs))
            return unreduced[-1]

        with replaced(loss, "call", record):
            value = call_loss(loss, y_true, y_pred, weights, *rest)
        count = _count(loss, [y_pred, *unreduced[-1:]], weights, count_dtype(value.dtype))
        return handle(loss, value, count if unreduced else None)

    with intercepting_losses(model, intercept):
        yield


def _count(loss: Any, masked: list[Any], weights: Any, dtype: str) -> Any:
    """What Keras divided the loss by, or None if that is a multiple of the rows, or the loss is a sum.

    Padding puts a mask on the predictions, and ``ignore_class`` puts one on the unreduced loss.
    """
    if loss.reduction in _SUMS:
        return None
    parts = [mask for each in masked if (mask := mask_of(each)) is not None]
    if loss.reduction == "mean_with_sample_weight" and weights is not None:
        parts.append(weights)
    if not parts:
        return None
    return ops.stop_gradient(ops.sum(functools.reduce(_product, [ops.cast(each, dtype) for each in parts])))


def _product(first: Any, second: Any) -> Any:
    """Multiply as Keras does, which drops a last axis of length 1 that only one of the two has."""
    lower, higher = sorted((first, second), key=lambda each: len(each.shape))
    if len(higher.shape) == len(lower.shape) + 1 and higher.shape[-1] == 1:
        higher = ops.squeeze(higher, -1)
    return lower * higher
