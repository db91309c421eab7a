"""How a step's rows and the learning rate follow from the number of workers."""

from __future__ import annotations

import math
from dataclasses import dataclass

# With fewer rows a worker spends its step on the exchange of gradients, and BatchNorm's statistics get noisy.
MIN_SHARE = 16


@dataclass(frozen=True)
class WorkerBatches:
    """Each worker takes ``batch_size`` rows, so the whole batch grows with their number, as in Horovod.

    With ``has_global_order`` they go on through the rows in the order of the global batch that began the fit.
    """

    batch_size: int
    val_batch_size: int
    scales_lr: bool
    has_global_order: bool = False

    def workers_for(self, slots: int, least: int) -> int:
        return slots

    def shares(self, workers: int) -> tuple[int, int]:
        """The rows in one worker's training batch and in its validation batch."""
        return self.batch_size, self.val_batch_size

    def step_rows(self, workers: int) -> int:
        """The rows in one step of all workers."""
        return self.batch_size * workers

    def lr_scale(self, workers: int) -> int:
        return workers if self.scales_lr else 1

    def advice(self, slots: int, *, scales_lr: bool) -> str:
        """How to put ``slots`` workers to use. ``scales_lr`` is whether ``num_proc`` scales the rate."""
        return f"num_proc={slots} would use them all"


@dataclass(frozen=True)
class GlobalBatches:
    """A step has the same ``rows`` rows on any number of workers, whose shares may differ by a row.

    Attributes:
        val_rows: The rows of a validation step over all workers.
        piece_rows: The most training rows that a worker runs at once.
        val_piece_rows: The same for validation.
        min_share: The fewest rows that are worth a worker. None if the user has chosen the workers.
        parameter: The one in which the user gave ``rows``.
    """

    rows: int
    val_rows: int
    piece_rows: int | None = None
    val_piece_rows: int | None = None
    min_share: int | None = MIN_SHARE
    parameter: str = "batch_size"

    def workers_for(self, slots: int, least: int) -> int:
        return slots if self.min_share is None else min(slots, max(least, self.rows // self.min_share))

    def shares(self, workers: int) -> tuple[int, int]:
        val_share = math.ceil(self.val_rows / workers)
        return math.ceil(self.rows / workers), min(val_share, self.val_piece_rows or val_share)

    def step_rows(self, workers: int) -> int:
        return self.rows

    def lr_scale(self, workers: int) -> int:
        return 1

    def advice(self, slots: int, *, scales_lr: bool) -> str:
        same_fit = f"num_proc={slots} with global_batch_size={self.rows}"
        if self.min_share is None:
            return f"num_proc={slots} would use them all"
        return f"{self.parameter}={slots * self.min_share} would use them all, and so would {same_fit}"

    @property
    def staging_workers(self) -> int:
        """The workers that staging writes files for. The order of rows follows from those files."""
        return max(1, self.rows // MIN_SHARE)


@dataclass(frozen=True)
class WholeBatches:
    """The workers split ``batch_size`` rows, but each reads in an order of its own.

    This is the default only where a global order will not do: in a run of an earlier release, with a reader
    that is not ours, and where its steps would be far from ``batch_size`` rows.

    Attributes:
        splits_validation: Whether the validation batch must split evenly too. That matters only where a fixed
            number of batches, and not every row, is validated on.
        lr_factor: What the rate is multiplied by, for any number of workers.
        min_share: The fewest rows that are worth a worker.
        may_be_uneven: Whether the workers' shares may differ by a row.
        reason: Why there is no global order, if the user could not tell from the parameters.
    """

    batch_size: int
    val_batch_size: int
    splits_validation: bool = False
    lr_factor: int = 1
    min_share: int = MIN_SHARE
    may_be_uneven: bool = False
    reason: str | None = None

    def workers_for(self, slots: int, least: int) -> int:
        """The most workers, from ``least`` to ``slots``, that can each take a useful share."""
        whole = math.gcd(self.batch_size, self.val_batch_size) if self.splits_validation else self.batch_size
        possible = range(least, min(slots, whole) + 1)
        counts = [count for count in possible if self.may_be_uneven or whole % count == 0]
        if not counts:
            raise ValueError(
                f"A batch of {whole} rows cannot be split evenly among min_num_proc={least} or more workers "
                f"on {slots} task slots. Lower min_num_proc, or make batch_size a multiple of it."
            )
        useful = [count for count in counts if self.batch_size // count >= self.min_share]
        return max(useful, default=counts[0])

    def shares(self, workers: int) -> tuple[int, int]:
        return math.ceil(self.batch_size / workers), math.ceil(self.val_batch_size / workers)

    def step_rows(self, workers: int) -> int:
        return self.batch_size

    def lr_scale(self, workers: int) -> int:
        return self.lr_factor

    def advice(self, slots: int, *, scales_lr: bool) -> str:
        enough = slots * max(min(MIN_SHARE, self.min_share), math.ceil(self.batch_size / slots))
        return (
            f"batch_size={enough} would use them all, and so would num_proc={slots}, which multiplies the "
            f"batch{' and the rate' * scales_lr}"
        )


Batching = WorkerBatches | GlobalBatches | WholeBatches


def describe(
    batching: Batching, workers: int, slots: int | None, rate: float | None, *, is_scalable: bool = True
) -> str:
    """The line that starts a fit. ``rate`` is the user's and ``slots`` the cluster's, where known."""
    share, scale = batching.shares(workers)[0], batching.lr_scale(workers)
    who = "1 worker" if workers == 1 else f"{workers} workers"
    rows = batching.step_rows(workers)
    each = f"{share:,}" if rows == share * workers else f"{share - 1:,} or {share:,}"
    details = [f"{each} each"] if workers > 1 else []
    if isinstance(batching, GlobalBatches) and share > (batching.piece_rows or share):
        details.append(f"at most {batching.piece_rows:,} at once")
    batch = f"a batch of {rows:,} rows" + (f" ({', '.join(details)})" if details else "")
    if rate is None:
        speed = "the optimizer's own learning rate" + (f" times {scale}" if scale > 1 else "")
    else:
        speed = f"a learning rate of {rate * scale:.4g}" + (f" ({rate:.4g} x {scale})" if scale > 1 else "")
    line = f"Training on {who} with {batch} and {speed}."
    if slots is not None and slots > workers:
        verb = "is" if slots - workers == 1 else "are"
        advice = batching.advice(slots, scales_lr=is_scalable)
        line += f" {slots - workers} of {slots} task slots {verb} idle: {advice}."
    if isinstance(batching, WholeBatches) and batching.reason:
        line += (
            f" {batching.reason}, so each worker fills batches of its own. For the same steps on any number "
            "of workers, set global_batch_size."
        )
    return line
