"""The stages that both readers share: load windows ahead, then decode and transform batches ahead."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from data_loaders.arguments import whole_number
from data_loaders.dataset import Dataset
from data_loaders.decoding import Decoder, NonFiniteReport, non_finite
from data_loaders.nested import check_size
from data_loaders.pools import Pool, StopSignal
from data_loaders.processes import ProcessFunction
from data_loaders.read_plan import Window
from data_loaders.rows import Rows, count
from data_loaders.transformation import Transformation
from data_loaders.windows import WindowLoader, affordable_lanes, deferred_columns, held_row_bytes

WINDOW_BYTES = 32 << 20

_BYTES_AHEAD = 256 << 20
_REQUESTS_PER_WORKER = 4  # A thread that reads a remote file mostly waits.
_POOL_TYPES = ("thread", "process", "dummy")

_Finished = tuple[Rows, int, dict[str, tuple[int, int]]]


@dataclass(frozen=True)
class _Finisher:
    """Decodes what is still in Arrow, and transforms. Also gives the rows that came in, and their NaNs."""

    decoder: Decoder
    transformation: Transformation | None

    def __call__(self, rows: Rows) -> _Finished:
        batch, faults = {}, {}
        for name, values in rows.items():
            if not isinstance(values, np.ndarray):
                values = self.decoder.decode(name, values, lenient=self.transformation is not None)
                faults[name] = non_finite(values)
            batch[name] = values if values.flags.writeable else values.copy()
        if self.transformation is not None and batch:
            # The function may return one array twice, a read-only one, or one that it will use again.
            batch = {name: values.copy() for name, values in self.transformation(batch).items()}
        return batch, count(rows), faults


class Pipeline:
    """A reader's threads and processes."""

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        workers_count: int,
        reader_pool_type: str,
        transformation: Transformation | None,
    ) -> None:
        whole_number("workers_count", workers_count, 1)
        if reader_pool_type not in _POOL_TYPES:
            raise ValueError(f"reader_pool_type must be one of {_POOL_TYPES}; got {reader_pool_type!r}.")
        if transformation is not None and not isinstance(transformation, Transformation):
            raise ValueError(
                f"transformation must be a Transformation; got {transformation!r}. "
                "Wrap a function as Transformation(row_fn=...) or Transformation(batch_fn=...)."
            )
        self.transformation = transformation or None
        if self.transformation is None:
            dataset.require_rectangular()
        widest = max(dataset.columns.values(), key=lambda column: column.row_bytes)
        row_bytes = sum(column.row_bytes for column in dataset.columns.values())
        check_size(f"column {widest.name!r} and the rest", batch_size, batch_size * row_bytes)

        self._dataset = dataset
        self._deferred = deferred_columns(dataset, self.transformation is not None)
        self.row_bytes = held_row_bytes(dataset, self._deferred)
        self.lanes = affordable_lanes(dataset)
        self.stop = StopSignal()
        self._report = NonFiniteReport()
        threads = 0 if reader_pool_type == "dummy" else workers_count
        # Sparse vectors and images can be far larger once decoded than they are in a window.
        self._batches_ahead = min(2 * threads, max(_BYTES_AHEAD // max(batch_size * row_bytes, 1), 1))
        self._prefetching = Pool(min(threads, 1), self.stop, "window")
        waiters = 1 if dataset._groups.storage.is_local else _REQUESTS_PER_WORKER
        self._reading = Pool(min(threads * waiters, self.lanes), self.stop, "file")
        self._finishing = Pool(threads, self.stop, "batch")

        self._finish: Callable[[Rows], _Finished] = _Finisher(dataset._decoder, self.transformation)
        self._processes = None
        # Arrow decodes without the GIL, so only Python code gains from a process.
        if reader_pool_type == "process" and (self.transformation or dataset._decoder.encoded):
            self._finish = self._processes = ProcessFunction(self._finish)

    def load(self, windows: Iterable[Window]) -> Iterator[Rows]:
        """The windows' rows. The next window is loaded while one is in use."""
        loader = WindowLoader(self._dataset, self._deferred, self._reading, self.stop, self._report)
        return self._prefetching.map(loader.load, windows, 1)

    def finish(self, batches: Iterable[Rows]) -> Iterator[tuple[Rows, int]]:
        """Each batch as the consumer gets it, with the number of rows it had before the transformation."""
        if not self._deferred and self.transformation is None:
            yield from ((batch, count(batch)) for batch in batches)
            return
        if self._processes is not None:
            batches = map(_compact, batches)
        for batch, rows, faults in self._finishing.map(self._finish, batches, self._batches_ahead):
            for name, counts in faults.items():
                self._report.add(name, counts, rows)
            yield batch, rows

    def close(self, wait: bool = False) -> None:
        self.stop.set()
        if self._processes is not None:
            self._processes.close()
        for pool in (self._prefetching, self._reading, self._finishing):
            pool.close(wait)


def _compact(rows: Rows) -> Rows:
    """A pickled slice of an Arrow array would carry its whole window."""
    return {
        name: values if isinstance(values, np.ndarray) else pa.concat_arrays([values])
        for name, values in rows.items()
    }
