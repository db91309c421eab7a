"""Stages a frame, unless the cache already has its rows or an unfinished run must go on with its own."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pyspark.sql import DataFrame

from data_loaders import ColumnOptions, Dataset
from data_loaders.parquet.opening import open_files
from data_loaders.storage import urls
from horovod_spark_ext.launch.spark.preflight import check_package
from horovod_spark_ext.screen import Screen
from horovod_spark_ext.staging import catalog, handles, job, store_checks, values
from horovod_spark_ext.staging.catalog import digest
from horovod_spark_ext.staging.fingerprint.identity import (
    FrameIdentity,
    describe_query,
    frame_token,
    identify,
    query_difference,
)
from horovod_spark_ext.staging.job import write_frame
from horovod_spark_ext.staging.manifest import Manifest
from horovod_spark_ext.staging.metadata import staged_metadata
from horovod_spark_ext.staging.plan import StagingPlan, check_frame, column_positions, plan_staging
from horovod_spark_ext.staging.request import DataRequest, PreparedData
from horovod_spark_ext.staging.store_checks import check_credentials
from horovod_spark_ext.staging.tasks import showing_rows
from horovod_spark_ext.stores.access import options_for
from horovod_spark_ext.stores.redaction import without_secrets
from horovod_spark_ext.stores.store import Store

logger = logging.getLogger(__name__)

# It changes only when datasets that an earlier release staged can no longer be used.
_KEY_VERSION = 1


@contextlib.contextmanager
def prepare_data(
    num_processes: int,
    store: Store,
    df: DataFrame,
    label_columns: Sequence[str],
    feature_columns: Sequence[str] | None,
    validation: float | str | None = None,
    sample_weight_col: str | None = None,
    compress_sparse: bool = False,
    partitions_per_process: int = 10,
    verbose: int = 0,
    *,
    column_dtypes: Mapping[str, str] | None = None,
    random_seed: int | None = None,
    on_null: str | float | bool = "error",
    pad_to: Mapping[str, int] | None = None,
    cache_key: str | None = None,
) -> Iterator[int]:
    """Write a frame to the store as Parquet, or find it in the cache.

    Inside the block, `fit_on_parquet()` trains on it and no driver evicts it. Arrays may differ in length,
    for a transformation to even out.

    Args:
        num_processes, partitions_per_process: Their product is the most Spark tasks that write the files.
        store: Where the files go.
        df: The frame. It is evaluated once.
        label_columns: The labels.
        feature_columns: None means every column but the labels, the weight and the validation column.
        validation: The fraction of rows for validation, or a boolean or numeric column that marks them.
        sample_weight_col: The column of sample weights.
        compress_sparse: Whether the metadata has each column's size, which requires one length.
        verbose: Above 0, progress is shown.
        column_dtypes: A NumPy type for single columns. Vectors are stored as float32 by default.
        random_seed: Decides which rows a fraction takes.
        on_null: "error", "drop", or a number or bool to fill with.
        pad_to: A length for single array columns.
        cache_key: Stands for the frame's rows in the cache, so that its sources are not examined.

    Yields:
        `dataset_idx`, the dataset's handle in this process.

    Raises:
        TypeError: `df` is not a Spark DataFrame, or `store` is not a `Store`.
        ValueError: An argument is wrong, a column cannot become a tensor, or a split would be empty.
    """
    check_frame(df)
    labels = _names(label_columns)
    if not labels:
        raise ValueError(f"label_columns must name at least one column, got {label_columns!r}.")
    if feature_columns is None:
        roles = {
            "label_columns": labels,
            "sample_weight_col": [sample_weight_col],
            "validation": [validation],
        }
        taken = {
            position
            for argument, names in roles.items()
            for position in column_positions(df, [name for name in names if isinstance(name, str)], argument)
        }
        feature_columns = [name for position, name in enumerate(df.columns) if position not in taken]
    request = DataRequest(
        feature_cols=_names(feature_columns),
        label_cols=labels,
        sample_weight_col=sample_weight_col,
        validation=validation,
        seed=random_seed or 0,
        options=ColumnOptions(
            column_dtypes=dict(column_dtypes or {}), on_null=on_null, pad_to=dict(pad_to or {})
        ),
        compress_sparse=compress_sparse,
        cache_key=cache_key,
        num_processes=num_processes,
        partitions_per_process=partitions_per_process,
        verbose=verbose,
        allow_ragged=True,
    )
    with without_secrets(store), _staged(df, store, request) as (dataset_idx, _, _):
        assert dataset_idx is not None
        with handles.open_block(store, dataset_idx):
            yield dataset_idx


@contextlib.contextmanager
def stage_frame(df: DataFrame, store: Store, request: DataRequest) -> Iterator[PreparedData]:
    """Stage a frame and yield its datasets, which no driver evicts while the block is open.

    The errors are those of `prepare_data`.
    """
    with _staged(df, store, request) as (dataset_idx, binding, options):
        request = dataclasses.replace(request, options=options)
        folders, manifest = binding.folders, binding.manifest
        datasets = {split: open_staged(store, folders[split], manifest, split, request) for split in folders}
        data = PreparedData(
            train=datasets["train"],
            val=datasets.get("val"),
            train_url=folders["train"],
            val_url=folders.get("val"),
            metadata=binding.properties()[2],
            dataset_idx=dataset_idx,
            staged=binding.origin(),
            is_split_by_fraction=isinstance(request.validation, float),
        )
        yield values.checked(data, request, binding.specs, manifest)


def open_staged(store: Store, url: str, manifest: Manifest, split: str, request: DataRequest) -> Dataset:
    """Open one split from its manifest, without listing or checking its files again."""
    # Staging left no nulls, so there are none for the reader to look for and drop.
    options = request.options
    if options.on_null == "drop":
        options = dataclasses.replace(options, on_null="error")
    return open_files(
        url, request.columns, options, options_for(store, url), files=manifest.known_files(split)
    )


def resumed_dataset(
    store: Store,
    key: str,
    plan_digest: str,
    request: DataRequest,
    held: contextlib.ExitStack,
    query: Mapping[str, Any],
) -> tuple[str, Manifest] | None:
    """Find the dataset of an unfinished run, whose cursor and split belong to the files that it began with.

    `key`, `plan_digest` and `query` describe this fit's own frame. The dataset's lease goes on `held`.

    Returns:
        Its name and manifest, or None if no run is resumed or its rows must be staged again.

    Raises:
        ValueError: This fit is known to be about other rows than the run was.
    """
    if (recorded := request.resumed) is None:
        return None
    name = recorded["name"]
    folder, is_same = urls.redact(catalog.folder_of(store, name)), name.startswith(key)
    if recorded["plan"] != plan_digest:
        raise _refusal(folder, "this fit has other columns, other settings for them, or another split")
    if not is_same and (difference := query_difference(recorded.get("query", {}), query)):
        raise _refusal(folder, f"this frame {difference}")
    if (manifest := held.enter_context(catalog.use(store, name))) is None:
        # Rows that are staged again are compared with the run's sample, which format version 2 lacks.
        if "query" not in recorded and not is_same and isinstance(request.validation, float):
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


@contextlib.contextmanager
def _staged(
    df: DataFrame, store: Store, request: DataRequest
) -> Iterator[tuple[int | None, handles.Binding, ColumnOptions]]:
    """Yield the dataset's handle, its binding, and the options under the stored column names."""
    if not isinstance(store, Store):
        raise TypeError(
            f"store must be a Store, got a {type(store).__name__}. Make one with Store.create(path)."
        )
    plan = plan_staging(df, request)
    if request.compress_sparse and not any(spec.is_vector for spec in plan.specs):
        warnings.warn("compress_sparse_cols has no effect: none of the columns is a vector.", stacklevel=2)
    check_credentials(df.sparkSession, store)
    # With a cache_key, a hit needs no look at the sources.
    identity = functools.cache(functools.partial(identify, df))
    rows = identity().digest if request.cache_key is None else ["cache_key", request.cache_key]
    key = digest([_KEY_VERSION, rows, plan.describe()])[: catalog.KEY_LENGTH]
    plan_digest = digest(plan.describe())
    query = describe_query(df, identity, request.cache_key)

    with contextlib.ExitStack() as on_exit, contextlib.ExitStack() as held:
        owner = store.prefix_path, frame_token(df), key
        handle = None if request.for_evaluation else held.enter_context(handles.hold(owner))
        chosen = handles.chosen_paths(store, handle.idx) if handle else {}
        if chosen:
            has_split = plan.validation is not None
            handles.check_safe_to_replace(store, chosen, identity().source_urls, has_validation=has_split)
        store_checks.check_outside_sources(store, df, chosen.values())
        # A frame may be read from a dataset of this very cache.
        source_urls = identity().source_urls if request.cache_key is None else []
        sources = {name for url in source_urls if (name := catalog.name_in(store, url))}
        for name in sources:
            held.enter_context(catalog.lease(store, name))
        screen = Screen(logger, request.verbose)
        with catalog.lock_for(store, key):
            found = resumed_dataset(store, key, plan_digest, request, held, query)
            if found is None and (found := catalog.find(store, key, held)) is not None:
                screen.say(f"Reusing the rows staged at {urls.redact(catalog.folder_of(store, found[0]))}")
            name, manifest = found or _write(df, identity, plan, request, store, key, held)
        if found is None:
            catalog.trim(store)
        on_exit.callback(catalog.trim, store, sources)

        job.check_lengths(plan.specs, manifest.columns, request)
        job.report_values(manifest)
        handles.publish(store, catalog.folder_of(store, name), manifest, chosen)
        binding = handles.Binding(
            prefix_path=store.prefix_path,
            name=name,
            folders=catalog.split_folders(store, name, manifest),
            manifest=manifest,
            metadata=staged_metadata(plan, manifest.columns, request.compress_sparse),
            specs=plan.specs,
            plan_digest=plan_digest,
            validation=request.validation,
            frame_columns=tuple(df.columns),
            query=query,
        )
        if handle:
            handles.bind(handle, binding)
        yield handle.idx if handle else None, binding, plan.options


def _write(
    df: DataFrame,
    identity: Callable[[], FrameIdentity],
    plan: StagingPlan,
    request: DataRequest,
    store: Store,
    key: str,
    held: contextlib.ExitStack,
) -> tuple[str, Manifest]:
    check_package(df.sparkSession)
    name = catalog.new_name(key)
    folder = catalog.folder_of(store, name)
    started, screen = time.monotonic(), Screen(logger, request.verbose)
    with catalog.writing(store, name, held):
        with showing_rows(screen, store, folder) if request.verbose else contextlib.nullcontext():
            manifest = write_frame(df, plan, request, store, folder)
        if request.cache_key is None and not identity().is_current(df):
            manifest = dataclasses.replace(manifest, reusable=False)
        manifest.write(store, folder)
    train, val = manifest.rows("train"), manifest.rows("val")
    counts = f"{train:,}" if request.for_evaluation else f"{train:,} training and {val:,} validation"
    screen.say(f"Staged {counts} rows in {time.monotonic() - started:.1f} s at {urls.redact(folder)}")
    if request.cache_key is None and (advice := identity().advice):
        screen.say(advice)
    return name, manifest


def _names(columns: Sequence[str] | None) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else () if columns is None else tuple(columns)
