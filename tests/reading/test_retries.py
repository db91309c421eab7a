"""A file system and an HTTP server that fail."""

import errno
import io
import itertools
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from fsspec.implementations.local import LocalFileSystem

from data_loaders import BatchReader, open_dataset
from data_loaders.storage import retries
from tests.reading.parquet import flat, id_batches, read_all, write, write_ids


class FlakyFileSystem(LocalFileSystem):
    """Local files. Every listing and read first calls `fault(operation, path)`, which may raise."""

    protocol = "faulty"
    cachable = False

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("faulty://"))

    def ls(self, path, detail=False, **options):
        self.fault("list", path)
        return super().ls(path, detail, **options)

    def _open(self, path, mode="rb", **options):
        fault = self.fault

        class File(io.FileIO):
            def read(self, size=-1):
                # Like a broken connection, a failure leaves the position somewhere else.
                data = super().read(size)
                return data[:-1] if fault("read", path) == "short" else data

        return File(path)


fsspec.register_implementation("faulty", FlakyFileSystem, clobber=True)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses asked for between attempts, none of which is waited out."""
    asked = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=time.monotonic, sleep=asked.append))
    return asked


@pytest.fixture
def large(tmp_path):
    """A row group of several read buffers, so that a failure comes in the middle of it."""
    return write(tmp_path / "a", {"id": np.arange(600_000)}, compression="none", use_dictionary=False)


def open_flaky(path, fault):
    return open_dataset(f"faulty://{path}", storage_options={"fault": fault})


@pytest.mark.parametrize(
    "failure", [ConnectionResetError(), TimeoutError(), RuntimeError("503"), "short"], ids=repr
)
def test_failed_reads_lose_and_repeat_no_row(large, pauses, failure):
    calls = itertools.count()

    def two_in_three(operation, path):
        if next(calls) % 3 and isinstance(failure, Exception):
            raise failure
        return failure if next(calls) % 3 == 0 and failure == "short" else None

    found = read_all(open_flaky(large, two_in_three), batch_size=50_000, reader_pool_type="dummy")
    np.testing.assert_array_equal(found["id"], np.arange(600_000))
    assert len(pauses) > 2


def test_a_failed_listing_of_a_subfolder_loses_no_file(tmp_path):
    for i in range(3):
        write(tmp_path / f"key={i}" / "a", {"id": [i]})
    failures = [OSError("connection lost")] * 2

    def fault(operation, path):
        if operation == "list" and path.endswith("key=1") and failures:
            raise failures.pop()

    assert read_all(open_flaky(tmp_path, fault))["id"].tolist() == [0, 1, 2]


def test_a_subfolder_that_may_not_be_listed_is_an_error_at_once(tmp_path, pauses):
    write(tmp_path / "open" / "a", {"id": [0]})
    write(tmp_path / "closed" / "a", {"id": [1]})

    def fault(operation, path):
        if path.endswith("closed"):
            raise PermissionError(path)

    with pytest.raises(PermissionError, match="closed"):
        open_flaky(tmp_path, fault)
    assert not pauses


def test_a_lasting_failure_ends_after_six_attempts_with_growing_pauses(tmp_path, pauses):
    attempts, down = [], []

    def fault(operation, path):
        if down:
            attempts.append(path)
            raise ConnectionError("unreachable")

    dataset = open_flaky(write_ids(tmp_path, [10]), fault)
    down.append(True)
    with pytest.raises(OSError, match=r"000\.parquet failed 6 times.*unreachable"):
        read_all(dataset)
    assert len(attempts) == 6
    assert pauses == sorted(pauses)
    assert 6 < sum(pauses) < 8


def test_a_network_mount_that_fails_mid_row_group_loses_no_row(large, monkeypatch, pauses):
    reads = itertools.count()

    class Mounted(io.FileIO):
        def read(self, size=-1):
            if self.tell() > 3_000_000 and next(reads) in (2, 4):
                raise OSError(errno.ESTALE, "Stale file handle")
            return super().read(size)

    dataset = open_dataset(large)
    monkeypatch.setattr(pa, "OSFile", lambda path: pa.PythonFile(Mounted(path), mode="r"))
    np.testing.assert_array_equal(read_all(dataset, batch_size=50_000)["id"], np.arange(600_000))
    assert len(pauses) == 2


def test_a_server_that_refuses_and_cuts_off_replies_changes_no_batch(tmp_path, pauses):
    file = write_ids(tmp_path, [30] * 4) / "000.parquet"
    data, requests = file.read_bytes(), itertools.count()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path == "/a" else 404)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()

        def do_GET(self):
            if "Range" not in self.headers:
                return self.do_HEAD()
            turn = next(requests) % 3
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = data[start : last + 1]
            self.send_response(503 if turn == 0 else 206)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return self.wfile.write(body[:-1] if turn == 1 else body)

        def log_message(self, *arguments):
            pass

    def batches(url):
        dataset = open_dataset(url)
        return id_batches(BatchReader(dataset, batch_size=8, window_bytes=800, reader_pool_type="dummy"), 15)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            found = batches(f"http://127.0.0.1:{server.server_port}/a")
        finally:
            server.shutdown()
    assert found == batches(file)
    assert sorted(flat(found)) == list(range(120))
    assert len(pauses) > 8


def test_a_remote_row_group_takes_one_request_for_all_its_columns(tmp_path, monkeypatch):
    columns = {f"c{number}": np.arange(4000) + number for number in range(30)}
    columns["list"] = [[row, row] for row in range(4000)]
    dataset = open_flaky(write(tmp_path / "a", columns, row_group_size=500), lambda *_: None)
    reads = []
    dataset.groups.storage.fs.fault = lambda operation, path: reads.append(operation)
    found = read_all(dataset, reader_pool_type="dummy")
    np.testing.assert_array_equal(found["c29"], np.arange(4000) + 29)
    np.testing.assert_array_equal(found["list"][:, 1], np.arange(4000))
    assert len(reads) == 1 + 8  # The footer, and the row groups.
