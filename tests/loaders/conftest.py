import threading

import pytest


@pytest.fixture(autouse=True)
def no_loader_thread_is_left():
    def loader_threads():
        return {thread for thread in threading.enumerate() if thread.name.startswith("async-loader")}

    before = loader_threads()
    yield
    assert loader_threads() <= before
