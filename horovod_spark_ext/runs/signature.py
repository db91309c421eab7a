"""Compares the network and the objective of a fit with those that its run's checkpoint was trained with.

A signature is a few texts by name. The driver keeps its own in the run's record. Only a worker knows the
layers of a network that it builds, so those are in a file of their own.
"""

from __future__ import annotations

import json
from collections.abc import Mapping

from horovod_spark_ext.runs.record import Run

_BUILT = "network.json"
_QUOTED_CHARACTERS = 160


def check_signature(run: Run, earlier: Mapping[str, str], signature: Mapping[str, str]) -> None:
    """Raise ``ValueError`` if the run has a checkpoint, and a name has another text than it had."""
    differences = [
        _difference(name, earlier[name], text)
        for name, text in signature.items()
        if earlier.get(name, text) != text
    ]
    if differences and run.has_checkpoint():
        raise ValueError(
            f"run_id {run.run_id!r} holds the checkpoint of another network or objective, which would "
            f"replace this fit's: {'; '.join(differences)}. Choose another run_id. To go on from its weights "
            "all the same, give the earlier fit's network to a fit with another run_id."
        )


def built_signature(run: Run) -> dict[str, str]:
    """Read the signature of the last network that a worker built for the run. It is empty if none did."""
    return dict(json.loads(run.read(_BUILT) or "{}"))


def record_built(run: Run, signature: Mapping[str, str]) -> None:
    """Check the signature of a network that a worker has built, and keep it for later fits."""
    if run.resumes is not None:
        earlier = built_signature(run)
        if run.found is not None and run.attempt == run.found["attempt"] + 1:
            earlier |= run.found.get("signature") or {}  # The last fit's driver may have had the network.
        check_signature(run, earlier, signature)
    run.write(_BUILT, json.dumps(dict(signature)).encode())


def _difference(name: str, there: str, here: str) -> str:
    """Long texts, such as lists of layers, are quoted from just before the place where they part."""
    is_long = max(len(there), len(here)) > _QUOTED_CHARACTERS
    pairs = enumerate(zip(there, here, strict=False))
    shared = next((index for index, (old, new) in pairs if old != new), min(len(there), len(here)))
    start = max(shared - _QUOTED_CHARACTERS // 4, 0) if is_long else 0
    stop = start + _QUOTED_CHARACTERS
    there, here = (
        "..." * bool(start) + text[start:stop] + "..." * (len(text) > stop) for text in (there, here)
    )
    return f"{name} is {there} there, and {here} here"
