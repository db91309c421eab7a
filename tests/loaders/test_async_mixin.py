import itertools
import logging
import random
import subprocess
import sys
import threading
import time

import pytest

from data_loaders.async_mixin import AsyncDataLoaderMixin, PassQueue
from data_loaders.base import BaseDataLoader

QUEUE_SIZES = pytest.mark.parametrize("size", [0, 1, 3, 64])


class Source(BaseDataLoader):
    def __init__(self, make_epoch, **kwargs):
        self.make_epoch = make_epoch

    def _iterate(self):
        yield from self.make_epoch()


class AsyncSource(AsyncDataLoaderMixin, Source):
    pass


def loader_of(make_epoch, size, **keywords):
    return AsyncSource(async_loader_queue_size=size, make_epoch=make_epoch, **keywords)


@QUEUE_SIZES
def test_each_iteration_is_one_pass_and_none_is_a_batch_like_any_other(size):
    with loader_of(lambda: [0, None, 2], size) as loader:
        assert [list(loader) for _ in range(3)] == [[0, None, 2]] * 3


@pytest.mark.parametrize(("size", "same_thread"), [(0, True), (2, False)])
def test_only_iterate_leaves_the_consumers_thread_and_only_with_a_queue(size, same_thread):
    class Tagged(AsyncSource):
        def _process_batch(self, batch):
            return batch, threading.get_ident()

    with Tagged(size, False, lambda: [threading.get_ident()]) as loader:
        [(made_on, processed_on)] = loader
    assert processed_on == threading.get_ident()
    assert (made_on == processed_on) == same_thread


@QUEUE_SIZES
@pytest.mark.parametrize("taken", [1, 5, 9, 10])
def test_the_epoch_after_one_left_early_starts_whole(size, taken):
    with loader_of(lambda: range(10), size) as loader:
        for _ in range(3):
            assert list(itertools.islice(loader, taken)) == list(range(taken))
        assert list(loader) == list(range(10))


def test_an_endless_pass_left_early_is_cut_at_the_same_place_whatever_the_timing():
    def run(seed):
        counter, pauses = itertools.count(), random.Random(seed)

        def endless():
            while True:
                time.sleep(pauses.random() / 1000)
                yield next(counter)

        with loader_of(endless, 3) as loader:
            epochs = []
            for _ in range(4):
                epochs.append(list(itertools.islice(loader, 2)))
                time.sleep(seed / 200)
            return epochs

    assert run(0) == run(3) == [[0, 1], [5, 6], [10, 11], [15, 16]]


@QUEUE_SIZES
@pytest.mark.parametrize("error", [KeyError("broken"), SystemExit(3)])
def test_an_error_reaches_the_consumer_every_time_after_the_batches_before_it(size, error):
    def failing():
        yield 1
        raise error

    with loader_of(failing, size) as loader:
        for _ in range(3):
            batches = iter(loader)
            assert next(batches) == 1
            with pytest.raises(type(error)) as caught:
                next(batches)
            assert caught.value is error


def test_an_error_in_the_dropped_part_of_an_epoch_is_not_swallowed():
    def failing():
        yield 1
        raise OSError("disk")

    with loader_of(failing, 4) as loader:
        next(iter(loader))
        with pytest.raises(OSError, match="disk"):
            next(iter(loader))


def test_an_empty_pass_is_repeated_only_on_demand():
    calls = []
    with loader_of(lambda: calls.append(1) or [], 64) as loader:
        assert list(loader) == list(loader) == []
        time.sleep(0.05)
    assert len(calls) == 2


def test_the_thread_stays_no_more_than_the_queue_size_ahead():
    made = []
    with loader_of(lambda: (made.append(n) for n in itertools.count()), 3) as loader:
        assert not made
        next(iter(loader))
        time.sleep(0.1)
    assert len(made) <= 4


def test_closing_ends_a_thread_that_waits_on_a_full_queue_and_runs_its_cleanup():
    cleaned = threading.Event()

    def endless():
        try:
            yield from itertools.count()
        finally:
            cleaned.set()

    loader = loader_of(endless, 1)
    batches = iter(loader)
    next(batches)
    loader.close_async_loader()
    assert cleaned.is_set()
    assert list(batches) == []
    loader.close_async_loader()
    with pytest.raises(RuntimeError, match="closed"):
        list(loader)


def test_closing_from_another_thread_frees_a_consumer_and_a_producer_stuck_in_the_reader():
    class StuckReader:
        entered, stopped = threading.Event(), threading.Event()

        def rows(self):
            self.entered.set()
            self.stopped.wait(60)
            yield "too late"

        def stop(self):
            self.stopped.set()

    reader = StuckReader()
    loader = loader_of(reader.rows, 1)
    loader.reader = reader
    closer = threading.Thread(target=lambda: reader.entered.wait(60) and loader.close_async_loader())
    closer.start()
    assert list(loader) == []
    closer.join()


def test_closing_while_the_thread_starts_still_ends_it(monkeypatch):
    def closed_meanwhile(*arguments):
        queue = PassQueue(*arguments)
        loader.close_async_loader()
        return queue

    monkeypatch.setattr("data_loaders.async_mixin.PassQueue", closed_meanwhile)
    loader = loader_of(lambda: range(3), 1)
    assert list(loader) == []


@QUEUE_SIZES
def test_closing_ends_an_iteration_under_way(size):
    with loader_of(lambda: range(3), size) as loader:
        batches = iter(loader)
        next(batches)
    assert list(batches) == []


def test_closing_returns_and_warns_when_nothing_can_wake_the_producer(caplog, monkeypatch):
    monkeypatch.setattr("data_loaders.async_mixin._EXIT_WAIT_SECONDS", 0.05)
    entered, release, threads = threading.Event(), threading.Event(), []

    def stuck():
        threads.append(threading.current_thread())
        yield 1
        entered.set()
        release.wait(60)

    with loader_of(stuck, 1) as loader:
        next(iter(loader))
        entered.wait(60)
    assert "still busy" in caplog.text
    release.set()
    threads[0].join(60)


def test_an_iterator_that_was_overtaken_fails_instead_of_stealing_batches():
    with loader_of(lambda: range(5), 2) as loader:
        old = iter(loader)
        next(old)
        new = iter(loader)
        assert next(new) == 0
        with pytest.raises(RuntimeError, match="twice at once"):
            next(old)
        assert list(new) == [1, 2, 3, 4]


def test_a_subclass_that_skips_the_mixins_constructor_still_prefetches():
    class Own(AsyncDataLoaderMixin, BaseDataLoader):
        def __init__(self, **kwargs):
            self.count = kwargs["batch_size"]

        def _iterate(self):
            return iter(range(self.count))

    with Own(batch_size=3, name="train") as loader:
        assert list(loader) == [0, 1, 2]


@pytest.mark.parametrize("size", [-1, 0.5, "4", None])
def test_a_bad_queue_size_is_named(size):
    with pytest.raises(ValueError, match="async_loader_queue_size"):
        loader_of(list, size)


@pytest.mark.parametrize("debug", [False, True])
def test_queue_activity_shows_only_when_debugging(debug, caplog):
    with caplog.at_level(logging.WARNING), loader_of(lambda: [1], 1, debug_data_loader=debug) as loader:
        list(loader)
    assert ("queue" in caplog.text) == debug


def test_a_program_that_never_closes_its_numpy_loader_exits_and_imports_no_framework():
    program = """
import sys
from data_loaders.numpy_data_loaders import NumpyInfiniteAsyncDataLoader as Loader
from tests.loaders.readers import counting_reader
next(iter(Loader(reader=counting_reader(4, num_epochs=None), batch_size=2, shuffling_queue_capacity=0)))
print(sorted({"torch", "pyspark", "tensorflow", "pandas", "horovod_spark_ext"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout.strip(), result.stderr) == (0, "[]", "")
