"""A real S3 server on loopback. Import the `s3` fixture into a test module or a conftest."""

import contextlib
import logging
import uuid
from typing import NamedTuple

import pytest


class Bucket(NamedTuple):
    url: str
    storage_options: dict

    def folder(self):
        """The URL of a folder that no other test uses."""
        return f"{self.url}/{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def s3():
    with serving() as bucket:
        yield bucket


@contextlib.contextmanager
def serving():
    s3fs = pytest.importorskip("s3fs")
    moto_server = pytest.importorskip("moto.server")

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = moto_server.ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    options = {
        "key": "dummy-access-key",
        "secret": "dummy-secret-key",
        "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
    }
    # Each module that imports the fixture gets a server, and moto's servers share one process-wide state.
    name = f"bucket-{uuid.uuid4().hex[:8]}"
    try:
        s3fs.S3FileSystem(skip_instance_cache=True, **options).mkdir(name)
        yield Bucket(f"s3://{name}", options)
    finally:
        server.stop()
