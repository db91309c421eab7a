"""A reader that is not ours, with Petastorm's members and its rule that reset() works only at the end."""

import itertools
from collections import namedtuple

import numpy as np


class ForeignReader:
    def __init__(self, items, num_epochs=1, batched_output=True, **attributes):
        self.items = items
        self.num_epochs = num_epochs
        self.batched_output = batched_output
        self.stopped = False
        self.last_row_consumed = True
        vars(self).update(attributes)
        self.reset()

    def reset(self):
        if not self.last_row_consumed:
            raise NotImplementedError
        self.last_row_consumed = False
        self.remaining = itertools.cycle(self.items) if self.num_epochs is None else iter(self.items)

    def __iter__(self):
        return self

    def __next__(self):
        item = None if self.stopped else next(self.remaining, None)
        if item is None:
            self.last_row_consumed = True
            raise StopIteration
        if isinstance(item, Exception):
            raise item
        return namedtuple("Item", item)(**item)

    def stop(self):
        self.stopped = True

    def join(self):
        pass


def counting_reader(*sizes, **keywords):
    """Row groups of these sizes, in which `id` counts from 0 and `pair` is (id, -id)."""
    groups = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return ForeignReader([{"id": ids, "pair": np.stack([ids, -ids], axis=1)} for ids in groups], **keywords)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def flat_ids(batches):
    return list(itertools.chain.from_iterable(ids(batches)))
