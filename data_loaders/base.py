"""The class that every data loader starts from."""

from collections.abc import Iterator
from typing import Any

from data_loaders.stored_paths import public


@public("data_loaders")
class BaseDataLoader:
    """An iterable of batches, in which one iteration is one epoch.

    A subclass implements `__len__` and the generator `_iterate`, and may override `_process_batch`.

    The built-in PyTorch loaders keep a column's type, but give bool as uint8 (a mask stays bool), uint16 as
    int32, wider unsigned types and times as int64, and text or uneven rows as a list. To keep the steps of a
    global batch, give one the reader's `batch_size` and no shuffling queue.
    """

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        # list() asks for a length as a hint, and does without one only on TypeError.
        raise _LengthNotImplemented(f"{type(self).__name__} does not implement __len__().")

    def _iterate(self) -> Iterator[Any]:
        """Yield the batches of one epoch."""
        raise NotImplementedError(f"{type(self).__name__} must implement the generator _iterate().")

    def _process_batch(self, batch: Any) -> Any:
        """Change a batch just before it is handed out. Always runs on the consumer's thread."""
        return batch

    def __iter__(self) -> Iterator[Any]:
        for batch in self._iterate():
            yield self._process_batch(batch)


class _LengthNotImplemented(NotImplementedError, TypeError):
    pass
