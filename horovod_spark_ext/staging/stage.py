"""Stages a frame, unless the cache already has its rows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

from pyspark.sql import DataFrame

from data_loaders import ColumnOptions
from data_loaders.storage import urls
from horovod_spark_ext.launch.spark.preflight import check_package
from horovod_spark_ext.screen import Screen
from horovod_spark_ext.staging import catalog, handles, job, store_checks, values
from horovod_spark_ext.staging.existing import open_staged, split_folders
from horovod_spark_ext.staging.fingerprint.identity import (
    FrameIdentity,
    describe_query,
    digest,
    frame_token,
    identify,
)
from horovod_spark_ext.staging.job import write_frame
from horovod_spark_ext.staging.manifest import Manifest
from horovod_spark_ext.staging.metadata import staged_metadata
from horovod_spark_ext.staging.plan import StagingPlan, check_frame, column_positions, plan_staging
from horovod_spark_ext.staging.request import DataRequest, PreparedData
from horovod_spark_ext.staging.resumed_dataset import kept_dataset
from horovod_spark_ext.staging.store_checks import check_credentials
from horovod_spark_ext.staging.tasks import showing_rows
from horovod_spark_ext.stores.redaction import without_secrets
from horovod_spark_ext.stores.store import Store

logger = logging.getLogger(__name__)

# It changes only when datasets that an earlier release staged can no longer be used.
_KEY_VERSION = 1

_key_locks: weakref.WeakValueDictionary[tuple[str, str], threading.Lock] = weakref.WeakValueDictionary()
_key_locks_guard = threading.Lock()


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
    """Writes a frame to the store as Parquet and yields its handle, `dataset_idx`.

    Inside the block, `fit_on_parquet()` trains on it and no driver evicts it. `feature_columns=None` means
    every column but the labels, the weight and the validation column. Vectors are stored as float32 unless
    `column_dtypes` says otherwise. Arrays may differ in length, for a transformation to even out.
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
    with without_secrets(store), _staged(df, store, request) as staged:
        assert staged.dataset_idx is not None
        with handles.open_block(store, staged.dataset_idx):
            yield staged.dataset_idx


@contextlib.contextmanager
def stage_frame(df: DataFrame, store: Store, request: DataRequest) -> Iterator[PreparedData]:
    """The frame's rows as datasets, which no driver evicts while the block is open."""
    with _staged(df, store, request) as staged:
        folders = staged.binding.folders
        request = dataclasses.replace(request, options=staged.options)
        datasets = {
            split: open_staged(store, folders[split], staged.manifest, split, request) for split in folders
        }
        data = PreparedData(
            train=datasets["train"],
            val=datasets.get("val"),
            train_url=folders["train"],
            val_url=folders.get("val"),
            metadata={name: dict(entry) for name, entry in staged.binding.properties[2].items()},
            dataset_idx=staged.dataset_idx,
            staged=staged.binding.origin(),
            is_split_by_fraction=isinstance(request.validation, float),
        )
        yield values.checked(data, request, staged.binding.specs, staged.manifest)


@dataclasses.dataclass(frozen=True)
class _Staged:
    dataset_idx: int | None
    binding: handles.Binding
    manifest: Manifest
    options: ColumnOptions


@contextlib.contextmanager
def _staged(df: DataFrame, store: Store, request: DataRequest) -> Iterator[_Staged]:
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
        with lock_for(store, key):
            name, manifest = (
                kept_dataset(store, key, plan_digest, request, held, query)
                or _find(store, key, request, held)
                or _write(df, identity, plan, request, store, key, held)
            )
        catalog.trim(store)
        on_exit.callback(catalog.trim, store, sources)

        job.check_lengths(plan.specs, manifest.columns, request)
        job.report_values(manifest)
        handles.publish(store, catalog.folder_of(store, name), manifest, chosen)
        binding = _binding(store, name, manifest, plan, request, df.columns)
        binding = dataclasses.replace(binding, query=query)
        if handle:
            handles.bind(handle, binding)
        yield _Staged(handle.idx if handle else None, binding, manifest, plan.options)


def _find(
    store: Store, key: str, request: DataRequest, held: contextlib.ExitStack
) -> tuple[str, Manifest] | None:
    if (found := find_cached(store, key, held)) is not None:
        folder = urls.redact(catalog.folder_of(store, found[0]))
        Screen(logger, request.verbose).say(f"Reusing the rows staged at {folder}")
    return found


def find_cached(store: Store, key: str, held: contextlib.ExitStack) -> tuple[str, Manifest] | None:
    """The name and manifest of a whole and reusable dataset with this key, which `held` then leases."""
    for name in catalog.names_for(store, key):
        with contextlib.ExitStack() as attempt:
            manifest = attempt.enter_context(catalog.use(store, name))
            if manifest is not None and manifest.reusable:
                held.enter_context(attempt.pop_all())
                return name, manifest
        catalog.discard(store, name)
    return None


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
    held.enter_context(catalog.lease(store, name))
    started, screen = time.monotonic(), Screen(logger, request.verbose)
    try:
        with showing_rows(screen, store, folder) if request.verbose else contextlib.nullcontext():
            manifest = write_frame(df, plan, request, store, folder)
        if request.cache_key is None and not identity().is_current(df):
            manifest = dataclasses.replace(manifest, reusable=False)
        manifest.write(store, folder)
    except BaseException:
        # If this fails too, the next staging removes the folder, which has no manifest.
        with contextlib.suppress(Exception):
            catalog.delete_files(store, name)
        raise
    train, val = manifest.rows("train"), manifest.rows("val")
    counts = f"{train:,}" if request.for_evaluation else f"{train:,} training and {val:,} validation"
    screen.say(f"Staged {counts} rows in {time.monotonic() - started:.1f} s at {urls.redact(folder)}")
    if request.cache_key is None and (advice := identity().advice):
        screen.say(advice)
    return name, manifest


def _binding(
    store: Store,
    name: str,
    manifest: Manifest,
    plan: StagingPlan,
    request: DataRequest,
    columns: Sequence[str],
) -> handles.Binding:
    train_rows, val_rows = manifest.rows("train"), manifest.rows("val")
    row_size = sum(sum(file.row_group_bytes) for file in manifest.files) / (train_rows + val_rows)
    return handles.Binding(
        prefix_path=store.prefix_path,
        name=name,
        folders=split_folders(store, name, manifest),
        properties=(
            train_rows,
            val_rows,
            staged_metadata(plan, manifest.columns, request.compress_sparse),
            row_size,
        ),
        specs=plan.specs,
        plan_digest=digest(plan.describe()),
        validation=request.validation,
        frame_columns=tuple(columns),
    )


def lock_for(store: Store, key: str) -> threading.Lock:
    """Parallel fits on one frame wait here for the first to stage it. Other frames do not wait."""
    with _key_locks_guard:
        return _key_locks.setdefault((store.prefix_path, key), threading.Lock())


def _names(columns: Sequence[str] | None) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else () if columns is None else tuple(columns)
