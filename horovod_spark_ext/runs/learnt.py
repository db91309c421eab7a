"""Keeps with a run what was learnt from its rows, such as vocabularies, since its weights depend on it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from horovod_spark_ext.runs.record import Run, check_version

FORMAT_VERSION = 1
_LEARNT = "learnt.json"


def read_learnt(run: Run) -> dict[str, Any]:
    """Return what the run's checkpoint was trained with, by subject. A run without one has nothing."""
    if run.is_empty or (data := run.read(_LEARNT)) is None or not run.has_checkpoint():
        return {}
    stored = json.loads(data)
    check_version(f"Run {run.run_id!r}", stored.pop("format_version", None), FORMAT_VERSION)
    return dict(stored)


def write_learnt(run: Run, learnt: Mapping[str, Any]) -> None:
    """Store it before the fit's first checkpoint. The caller holds the run's lock.

    Raises:
        ValueError: Another fit trained the run with other vocabularies before this one had the lock.
    """
    if "preprocessing" in learnt and read_learnt(run).get("preprocessing") not in (
        None,
        learnt["preprocessing"],
    ):
        raise ValueError(
            f"Another fit trained run {run.run_id!r} while this one read its rows. Fit again to continue "
            "from there, or choose another run_id."
        )
    if learnt:
        run.write(_LEARNT, json.dumps({"format_version": FORMAT_VERSION, **learnt}).encode())
