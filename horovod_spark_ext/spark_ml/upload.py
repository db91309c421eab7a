"""Gets a large network to the executors of a Spark Connect session.

Classic Spark broadcasts a large function. Connect puts it in the plan, which is sent anew with every question
about the frame, and must fit in one message of 128 MB.
"""

from __future__ import annotations

import tempfile
import threading
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from horovod_spark_ext.launch.spark_slots import is_connect
from horovod_spark_ext.spark_ml.scorer import PackedScorer

# A session keeps its files until it ends, so a small network is better off in the plan.
_MAX_BYTES_IN_PLAN = 8 << 20

_uploaded: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
_uploading = threading.Lock()


def for_tasks(scorer: PackedScorer, session: Any) -> PackedScorer:
    """The scorer in a form that the session's tasks can be sent."""
    if not is_connect(session) or len(scorer.data) <= _MAX_BYTES_IN_PLAN:
        return scorer
    uploaded = _UploadedScorer(scorer.digest, b"", scorer.use_gpu)
    with _uploading:
        digests = _uploaded.setdefault(session, set())
        if scorer.digest not in digests:
            with tempfile.TemporaryDirectory(prefix="horovod-spark-ext-") as folder:
                path = Path(folder, uploaded.file_name)
                path.write_bytes(scorer.data)
                session.addArtifacts(path.as_uri(), file=True)
            digests.add(scorer.digest)
    return uploaded


class _UploadedScorer(PackedScorer):
    @property
    def file_name(self) -> str:
        return f"horovod-spark-ext-{self.digest}.model"

    def _read(self) -> bytes:
        from pyspark import SparkFiles  # A client may be installed without it.

        return Path(SparkFiles.get(self.file_name)).read_bytes()
