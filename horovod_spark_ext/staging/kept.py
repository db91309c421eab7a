"""Finds the dataset of an unfinished run, whose cursor and split belong to the files that it began with."""

from __future__ import annotations

import contextlib
import warnings

from horovod_spark_ext.staging import catalog
from horovod_spark_ext.staging.manifest import Manifest
from horovod_spark_ext.staging.request import DataRequest
from horovod_spark_ext.stores import Store, urls


def kept_dataset(
    store: Store, key: str, plan_digest: str, request: DataRequest, held: contextlib.ExitStack
) -> tuple[str, Manifest] | None:
    """Its name and manifest, if this fit can use it. ``key`` and ``plan_digest`` are this fit's own."""
    if request.kept is None:
        return None
    name, manifest = request.kept["name"], None
    if request.kept["plan"] != plan_digest:
        problem = "this fit has other columns or another split"
    else:
        problem, manifest = "they have been deleted", held.enter_context(catalog.use(store, name))
    folder = urls.redact(catalog.folder_of(store, name))
    if manifest is None:
        warnings.warn(
            f"The unfinished run cannot go on with the rows staged at {folder}, because {problem}. It goes "
            "on with this frame, so it may now validate on rows that it has trained on.",
            stacklevel=2,
        )
        return None
    if not name.startswith(key):
        warnings.warn(
            f"The run is unfinished, so it goes on with the rows staged at {folder}, which may differ from "
            "this frame's. To train on the frame as it is now, choose another run_id.",
            stacklevel=2,
        )
    return name, manifest
