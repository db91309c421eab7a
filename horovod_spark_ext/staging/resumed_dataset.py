"""Finds the dataset of an unfinished run, whose cursor and split belong to the files that it began with."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

from data_loaders.storage import urls
from horovod_spark_ext.staging import catalog
from horovod_spark_ext.staging.fingerprint.identity import query_difference
from horovod_spark_ext.staging.manifest import Manifest
from horovod_spark_ext.staging.request import DataRequest
from horovod_spark_ext.stores.store import Store


def kept_dataset(
    store: Store,
    key: str,
    plan_digest: str,
    request: DataRequest,
    held: contextlib.ExitStack,
    query: Mapping[str, Any] | None = None,
) -> tuple[str, Manifest] | None:
    """Its name and manifest, or None if there is none. `key`, `plan_digest` and `query` are this fit's own.

    Raises:
        ValueError: This fit is known to be about other rows than the run was.
    """
    if (kept := request.kept) is None:
        return None
    name = kept["name"]
    folder, is_same = urls.redact(catalog.folder_of(store, name)), name.startswith(key)
    if kept["plan"] != plan_digest:
        raise _refusal(folder, "this fit has other columns, other settings for them, or another split")
    if not is_same and (difference := query_difference(kept.get("query", {}), query or {})):
        raise _refusal(folder, f"this frame {difference}")
    if (manifest := held.enter_context(catalog.use(store, name))) is None:
        # Rows that are staged again are compared with the run's sample, which format version 2 lacks.
        if "query" not in kept and not is_same and isinstance(request.validation, float):
            raise _refusal(folder, "they have been deleted, and this frame may be split in another way")
        return None
    if not is_same:
        warnings.warn(
            f"The run is unfinished, so it goes on with the rows staged at {folder}, which may differ from "
            "this frame's. To train on the frame as it is now, choose another run_id.",
            stacklevel=2,
        )
    return name, manifest


def _refusal(folder: str, reason: str) -> ValueError:
    return ValueError(
        f"The run with this run_id was interrupted while it trained on the rows staged at {folder}, and "
        f"{reason}. Run the same program again to finish it, or choose another run_id for this frame."
    )
