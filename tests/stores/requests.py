"""Records the requests that a store on S3 makes in this process."""

import contextlib


@contextlib.contextmanager
def requests_of(store):
    """Yields a list that gains the name of each S3 operation, such as "GetObject"."""
    names = []

    def record(model, **details):
        names.append(model.name)

    events = store.fs.connect().meta.events
    events.register("before-call.s3", record)
    try:
        yield names
    finally:
        events.unregister("before-call.s3", record)
