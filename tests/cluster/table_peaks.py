"""Takes a small and a large table from a fit to scoring, and prints each step's peak memory as JSON."""

import contextlib
import json
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.store import Store
from tests.cluster import sessions
from tests.contract.frameworks import write_rows
from tests.embeddings.numbered import estimator

ROWS, WIDTH, WORKERS = 1 << 20, 256, 4


def peaks_of(process):
    """The most resident memory, which counts mapped pages, and the most address space that it has had."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return np.array([int(re.search(rf"{name}:\s+(\d+)", status)[1]) << 10 for name in ("VmHWM", "VmPeak")])


@contextlib.contextmanager
def watching(found, name, *, in_spark):
    """Note the peaks of the Python processes that Spark has started, or else of the fit's workers."""
    done, highest = threading.Event(), np.zeros(2, np.int64)

    def watch():
        while not done.wait(0.05):
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError, TypeError):  # It has just ended.
                    is_sparks = any(each.name() == "java" for each in child.parents())
                    if child.name().startswith("python") and is_sparks == in_spark:
                        np.maximum(highest, peaks_of(child), out=highest)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    found[name] = highest.tolist()


def journey(spark, folder, rows):
    found, ids = {}, np.arange(0, rows, 8)
    path = write_rows(folder / "rows", id=ids[:32], y=ids[:32] + 0.0)
    store = Store.create(str(folder / "store"), save_runs=False)
    with watching(found, "workers", in_spark=False):
        fit = estimator(
            "built-in", rows, WIDTH, 0.0, store=store, backend=LocalBackend(WORKERS), batch_size=8
        )
        model = fit.fit_on_parquet(train_path=path)
    model.save(folder / "model")
    loaded = type(model).load(folder / "model")
    # These ids touch every part of the table in each batch.
    df = spark.range(20_000, numPartitions=1).selectExpr(f"pmod(xxhash64(id), {rows}) as id")
    with watching(found, "tasks", in_spark=True):
        for each in (model, loaded):
            assert each.transform(df).selectExpr("max(abs(y__output - id))").first()[0] < 0.5
        exported = model.export_table("table").selectExpr("count(*)", f"max(abs(vector[{WIDTH - 1}] - row))")
        assert tuple(exported.first()) == (rows, 0)
    wanted = np.random.default_rng(0).integers(rows, size=20_000)
    for each in (model, loaded):
        np.testing.assert_allclose(each.predict(pd.DataFrame({"id": wanted})).y__output, wanted, atol=0.5)
    found["driver"] = peaks_of(psutil.Process()).tolist()

    assert loaded.getModel().table.weight[rows - 1, 0] == rows - 1
    with watching(found, "workers of a further fit", in_spark=False):
        further = fit.copy({"model_fn": None, "model": loaded.getModel()}).fit_on_parquet(train_path=path)
    assert further.getModel().table.weight[rows - 1, 0] == rows - 1
    found["driver with getModel"] = [int(peaks_of(psutil.Process())[0]), 0]  # That maps the table's file.
    return found


if __name__ == "__main__":
    root = Path(sys.argv[1])
    with sessions.session(root, "127.0.0.1", {"spark.master": "local[1]"}) as session:
        small, large = (journey(session, root / str(rows), rows) for rows in (256, ROWS))
    print(json.dumps({name: np.subtract(large[name], small[name]).tolist() for name in large}))
