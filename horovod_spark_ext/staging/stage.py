"""Opens the data of a fit: a frame, which is staged unless the cache has its rows, or existing Parquet.

An unfinished run goes on with the rows that it began with. Nothing is written beside the user's own files.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame

from data_loaders import ColumnOptions, Dataset
from data_loaders.decode.arrow import is_nested
from data_loaders.decode.columns import by_exact_name, matching_names
from data_loaders.decode.nulls import OnNull
from data_loaders.decode.sequences import LONGEST
from data_loaders.decode.structs import struct_error
from data_loaders.parquet.dataset import require_rectangular
from data_loaders.parquet.discovery import pattern_advice, real_paths
from data_loaders.parquet.filters import Filters, has_filters
from data_loaders.parquet.footers import NoFilesError
from data_loaders.parquet.opening import open_files
from data_loaders.parquet.tables import Table, table_url
from data_loaders.storage import files, urls
from data_loaders.user_warnings import warn
from horovod_spark_ext import internals
from horovod_spark_ext.launch.spark.preflight import check_package
from horovod_spark_ext.screen import Screen
from horovod_spark_ext.staging import store_checks, values
from horovod_spark_ext.staging.cache import catalog, fingerprint, handles
from horovod_spark_ext.staging.cache.catalog import Entry, Manifest, digest
from horovod_spark_ext.staging.cache.fingerprint import FrameIdentity
from horovod_spark_ext.staging.cache.handles import Binding
from horovod_spark_ext.staging.fields import with_fields
from horovod_spark_ext.staging.metadata import parquet_metadata
from horovod_spark_ext.staging.plan import StagingPlan, check_frame, column_positions, plan_staging
from horovod_spark_ext.staging.progress import showing_rows
from horovod_spark_ext.staging.request import DataRequest, PreparedData
from horovod_spark_ext.staging.sources import folds
from horovod_spark_ext.staging.store_checks import visible_path
from horovod_spark_ext.staging.writer import write_frame
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.access import StrPath, options_for
from horovod_spark_ext.stores.redaction import without_secrets
from horovod_spark_ext.stores.store import Store

logger = logging.getLogger(__name__)

# It changes only when datasets that an earlier release staged can no longer be used.
_KEY_VERSION = 1
# A frame that cannot be reused gets a remark only if staging it took this long.
_WORTH_CACHING_SECONDS = 30.0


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
    on_null: OnNull = "error",
    pad_to: Mapping[str, int] | None = None,
    cache_key: str | None = None,
    categorical_cols: Sequence[str] = (),
    continuous_cols: Sequence[str] = (),
    hash_cols: Mapping[str, int] | None = None,
) -> Iterator[int]:
    """Write a frame to the store as Parquet, or find it in the cache.

    Inside the block, `fit_on_parquet()` trains on it and no driver evicts it. Arrays may differ in length,
    for a transformation to even out.

    The handle means something only in this process, and nested blocks get 0, 1 and so on. If the store has a
    `train_path` or `val_path`, or overrides `get_train_data_path`, a copy of the files goes there.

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
        on_null: "error", "drop", or a number or bool to fill with. Or a dict of those, or of text, by column.
        pad_to: A length for single array columns.
        cache_key: Stands for the frame's rows in the cache, so that its sources are not examined.
        categorical_cols, continuous_cols, hash_cols: The fit's. Those columns are staged with their nulls.

    Yields:
        `dataset_idx`, the dataset's handle in this process.

    Raises:
        TypeError: `df` is not a Spark DataFrame, or `store` is not a `Store`.
        ValueError: An argument is wrong, a column cannot become a tensor, or a split would be empty.
    """
    check_frame(df)
    if not isinstance(store, Store):
        raise TypeError(
            f"store must be a Store, got a {type(store).__name__}. Make one with Store.create(path)."
        )
    labels = _names(label_columns)
    if not labels:
        raise ValueError(f"label_columns must name at least one column, got {label_columns!r}.")
    if LONGEST in map(str, (pad_to or {}).values()):
        raise ValueError(
            "A stored row has no batch, so prepare_data cannot pad to 'longest'. Give that to the estimator."
        )
    if feature_columns is None:
        roles = {
            "label_columns": labels,
            "sample_weight_col": [sample_weight_col],
            "validation": [validation],
        }
        named = with_fields(df, [*labels, sample_weight_col, validation])
        taken = {
            position
            for argument, names in roles.items()
            for position in column_positions(
                named, [name for name in names if isinstance(name, str)], argument
            )
        }
        feature_columns = [name for position, name in enumerate(df.columns) if position not in taken]
    request = DataRequest(
        feature_cols=(*_names(feature_columns), *_names(categorical_cols), *_names(continuous_cols)),
        label_cols=labels,
        sample_weight_col=sample_weight_col,
        validation=validation,
        seed=random_seed or 0,
        options=ColumnOptions(
            column_dtypes=dict(column_dtypes or {}),
            on_null=on_null,
            pad_to=dict(pad_to or {}),
            hash_cols=dict(hash_cols or {}),
            categorical_cols=_names(categorical_cols),
            continuous_cols=_names(continuous_cols),
        ),
        compress_sparse=compress_sparse,
        cache_key=cache_key,
        num_processes=num_processes,
        partitions_per_process=partitions_per_process,
        verbose=verbose,
        allow_ragged=True,
    )
    with without_secrets(store), _staged(df, store, request) as (dataset_idx, _):
        assert dataset_idx is not None
        with handles.open_block(store, dataset_idx):
            yield dataset_idx


@contextlib.contextmanager
def stage_frame(df: DataFrame, store: Store, request: DataRequest) -> Iterator[PreparedData]:
    """Stage a frame and yield its datasets, which no driver evicts while the block is open.

    The errors are those of `prepare_data`.
    """
    with _staged(df, store, request) as (_, binding):
        request = binding.plan.request
        data = _open_staged(store, binding, request, with_val=True)
        yield values.checked(data, request, binding.plan.specs, binding.entry.manifest.columns)


@contextlib.contextmanager
def open_parquet(
    store: Store,
    request: DataRequest,
    dataset_idx: int | None = None,
    train_path: StrPath | Table | None = None,
    val_path: StrPath | Table | None = None,
    filters: Filters = None,
) -> Iterator[PreparedData]:
    """Open existing Parquet or tables for a fit, and lease it if it lies in the store's cache.

    The last four arguments are those of `HorovodEstimator.fit_on_parquet`. Without `val_path`,
    `request.validation` selects the validation set that goes with the training data, or where there is none,
    a split of the training data. Training never gets a file of the validation set, nor a flagged row.

    Raises:
        TypeError: A path is neither a table nor the path of one file or folder.
        ValueError: The data is absent or empty, or does not suit the request.
    """
    for argument, given in (("train_path", train_path), ("val_path", val_path)):
        if not isinstance(given, str | os.PathLike | None) and table_url(given) is None:
            raise TypeError(
                f"{argument} must be the path of one file or folder, got a {type(given).__name__}. Give the "
                "folder that holds the files, a deltalake.DeltaTable or a pyiceberg table, or load the rows "
                "with Spark and use fit(df)."
            )
    if train_path is not None and dataset_idx is not None:
        raise ValueError(
            f"Pass train_path or dataset_idx, not both: got dataset_idx={dataset_idx!r} and a path."
        )
    if train_path is None and dataset_idx is None:
        dataset_idx = handles.innermost(store)
    wants_val = request.validation is not None and val_path is None
    with contextlib.ExitStack() as held:
        if binding := handles.binding_of(store, dataset_idx):
            if has_filters(filters):
                raise ValueError(
                    "filters cannot be applied to the rows that prepare_data staged. Filter the frame that "
                    "you give it."
                )
            binding = _leased(store, binding, request, held)
            data = _open_staged(store, binding, request, with_val=wants_val)
            if val_path is not None:
                val_url = _located(store, val_path, "validation")
                val = _open(store, val_path, val_url, "val", request, None, held)
                data = replace(data, val=val, val_url=val_url)
        else:
            path = store.get_train_data_path(dataset_idx) if train_path is None else train_path
            train_url = _located(store, path, "training")
            if wants_val and train_path is None:
                val_path = _existing(store, urls.unescaped(store.get_val_data_path(dataset_idx)))
            data = _open_paths(store, path, train_url, val_path, request, filters, held)
        data = _with_validation(data, request, binding, filters)
        specs, stats = (binding.plan.specs, binding.entry.manifest.columns) if binding else ((), {})
        yield values.checked(data, request, specs, stats)


def _open_staged(store: Store, binding: Binding, request: DataRequest, *, with_val: bool) -> PreparedData:
    """Open a staged dataset from its manifest, without listing or checking its files again."""
    options = request.options
    folders = {split: url for split, url in binding.entry.folders.items() if split == "train" or with_val}
    known = binding.entry.manifest.files_of
    sets = {
        split: open_files(url, request.columns, options, options_for(store, url), files=known(split))
        for split, url in folders.items()
    }
    staged, inferred = binding.metadata(), parquet_metadata(sets["train"].columns)
    return PreparedData(
        train=sets["train"],
        val=sets.get("val"),
        train_url=folders["train"],
        val_url=folders.get("val"),
        metadata={name: staged.get(name, entry) for name, entry in inferred.items()},
        staged=binding.origin(),
        is_split_by_fraction="val" in sets and isinstance(binding.plan.request.validation, float),
    )


def _resumed_dataset(
    store: Store,
    key: str,
    plan: StagingPlan,
    query: Mapping[str, Any],
    request: DataRequest,
    held: contextlib.ExitStack,
) -> Entry | None:
    """Find the dataset of an unfinished run, whose cursor and split belong to the files that it began with.

    `key`, `plan` and `query` describe this fit's own frame. The dataset's lease goes on `held`.

    Returns:
        The dataset, or None if no run is resumed or its rows must be staged again.

    Raises:
        ValueError: This fit is known to be about other rows than the run was.
    """
    if (recorded := request.resumed) is None:
        return None
    name = recorded["name"]
    folder, is_same = urls.redact(catalog.folder_of(store, name)), name.startswith(key)
    if recorded["plan"] != digest(plan.describe()):
        raise _refusal(folder, "this fit has other columns, other settings for them, or another split")
    if not is_same and (difference := fingerprint.query_difference(recorded.get("query", {}), query)):
        raise _refusal(folder, f"this frame {difference}")
    if (entry := catalog.use(store, name, held)) is None:
        # Rows that are staged again are compared with the run's sample, which format version 2 lacks.
        if "query" not in recorded and not is_same and isinstance(request.validation, float):
            raise _refusal(folder, "they have been deleted, and this frame may be split in another way")
        return None
    if not is_same:
        warn(
            f"The run is unfinished, so it goes on with the rows staged at {folder}, which may differ from "
            "this frame's. To train on the frame as it is now, choose another run_id."
        )
    return entry


def _refusal(folder: str, reason: str) -> ValueError:
    return ValueError(
        f"The run with this run_id was interrupted while it trained on the rows staged at {folder}, and "
        f"{reason}. Run the same program again to finish it, or choose another run_id for this frame."
    )


@contextlib.contextmanager
def _staged(df: DataFrame, store: Store, request: DataRequest) -> Iterator[tuple[int | None, Binding]]:
    """Stage a frame or find it staged, and yield its `dataset_idx` and what that stands for."""
    plan = plan_staging(df, request)
    if request.compress_sparse and not any(spec.is_vector for spec in plan.specs):
        warn("compress_sparse_cols has no effect: none of the columns is a vector.")
    store_checks.check_credentials(df.sparkSession, store)
    # With a cache_key, a hit needs no look at the sources.
    identity = functools.cache(functools.partial(fingerprint.identify, df))
    rows = identity().digest if request.cache_key is None else ["cache_key", request.cache_key]
    query = fingerprint.describe_query(df, identity, request.cache_key)

    with contextlib.ExitStack() as on_exit, contextlib.ExitStack() as held:
        in_spark = held.enter_context(contextlib.ExitStack())
        source, fold = df, internals.model_iterator_of_trial()
        # Spark caches a tuner's fold, so a trial's frame that is not cached has been through a Pipeline.
        if fold is not None and not (df.is_cached or request.for_evaluation or request.cache_key):
            source, checksum = in_spark.enter_context(folds.checksummed(fold, df, plan, identity()))
            rows, settled = ["checksum", checksum], replace(identity(), doubt=None, is_checked=True)
            identity = functools.cache(lambda: settled)
        key = digest([_KEY_VERSION, rows, plan.describe()])[: catalog.KEY_LENGTH]
        if request.continued and not request.continued["name"].startswith(key):
            plan = replace(plan, request=replace(plan.request, continued=None))
        owner = store.prefix_path, fingerprint.frame_token(df), key
        handle = None if request.for_evaluation else held.enter_context(handles.hold(owner))
        chosen = handles.chosen_paths(store, handle.idx) if handle else {}
        if chosen:
            has_split = request.validation is not None
            handles.check_safe_to_replace(store, chosen, identity().source_urls, has_validation=has_split)
        store_checks.check_outside(store, fingerprint.source_folders(df), chosen.values())
        # A frame may be read from a dataset of this very cache.
        source_urls = identity().source_urls if request.cache_key is None else []
        sources = {name for url in source_urls if (name := catalog.name_in(store, url))}
        for name in sources:
            held.enter_context(catalog.lease(store, name))
        with catalog.lock_for(store, key):
            entry = _resumed_dataset(store, key, plan, query, request, held)
            like = request.resumed or plan.request.continued
            if entry is None and (entry := catalog.find(store, key, held, like)) is not None:
                _say_rows(request, entry.manifest, entry.folder, "Reusing {} staged earlier.")
                if entry.is_only_evaluated and not request.for_evaluation:
                    catalog.mark_use(store, entry.folder, for_evaluation=False)
            if entry is None:
                check_package(df.sparkSession)
                entry = catalog.add(
                    store, key, held, functools.partial(_write, source, identity, plan, store)
                )
        in_spark.close()
        on_exit.callback(catalog.trim, store, sources)

        values.check_lengths(plan.specs, entry.manifest.columns, request)
        values.report_values(entry.manifest, request)
        handles.publish(store, entry, chosen)
        binding = Binding(store.prefix_path, entry, plan, query)
        if handle:
            handles.bind(handle, binding)
        yield handle.idx if handle else None, binding


def _write(
    df: DataFrame, identity: Callable[[], FrameIdentity], plan: StagingPlan, store: Store, folder: str
) -> Manifest:
    request = plan.request
    if request.for_evaluation:
        catalog.mark_use(store, folder, for_evaluation=True)
    started, screen = time.monotonic(), Screen(logger, request.verbose)
    with showing_rows(screen, df, store, folder) if request.verbose else contextlib.nullcontext():
        manifest = write_frame(df, plan, store, folder)
    seconds = time.monotonic() - started
    _say_rows(request, manifest, folder, f"Staged {{}} in {seconds:.1f} s.")
    if request.cache_key is not None:
        return manifest
    if advice := identity().advice:
        screen.detail(advice)
    if seconds > _WORTH_CACHING_SECONDS and not identity().is_checked and request.verbose == 1:
        screen.say("The next fit will stage them again, unless you call df.cache() or pass a cache_key.")
    return replace(manifest, reusable=identity().is_current(df))


def _say_rows(request: DataRequest, manifest: Manifest, folder: str, template: str) -> None:
    train, val, screen = manifest.rows("train"), manifest.rows("val"), Screen(logger, request.verbose)
    screen.say(
        template.format(f"{train:,} training and {val:,} validation rows" if val else f"{train:,} rows")
    )
    screen.detail(f"They are at {urls.redact(folder)}")


def _names(columns: Sequence[str] | None) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else () if columns is None else tuple(columns)


def _leased(store: Store, binding: Binding, request: DataRequest, held: contextlib.ExitStack) -> Binding:
    """Lease the dataset that `prepare_data` staged, or else that of the run to resume, and check it."""
    plan, name = binding.plan, binding.entry.name
    resumed = _resumed_dataset(store, name[: catalog.KEY_LENGTH], plan, binding.query, request, held)
    if (entry := resumed or catalog.use(store, name, held)) is None:
        raise ValueError(
            f"The dataset at {urls.redact(binding.entry.folder)} was evicted or has lost "
            "files since it was prepared. Call fit_on_parquet inside `with prepare_data(...)`."
        )
    # prepare_data lets arrays differ in length, and only now is it known whether this fit can take that.
    stored = [spec.name for spec in plan.specs]
    read = {match: match for name in request.columns for match in matching_names(name, stored)}
    pads = by_exact_name(request.options.plain_pads, read, stored)
    uneven = {match for name in request.options.forms for match in matching_names(name, stored)}
    specs = (replace(spec, is_uneven=spec.name in uneven) for spec in plan.specs if spec.name in read)
    used = [replace(spec, pad_to=spec.pad_to or pads.get(spec.name)) for spec in specs]
    if padded := [spec.name for spec in plan.specs if spec.name in uneven and spec.pad_to]:
        raise ValueError(
            f"prepare_data has padded {padded}, so the rows' own lengths are lost, and this fit needs them "
            "to mask, truncate or pad. Give pad_to to the estimator only."
        )
    hashed = {match for name in request.options.hash_cols for match in matching_names(name, stored)}
    for spec in (spec for spec in plan.specs if spec.name in hashed and not spec.is_hashed):
        if spec.pad_to or (spec.fill is not None and entry.manifest.columns[spec.name].nulls):
            raise ValueError(
                f"prepare_data has filled or padded column {spec.name!r}, and those values would be hashed "
                "as any other. Give hash_cols to prepare_data too."
            )
    values.check_lengths(used, entry.manifest.columns, request)
    values.report_values(entry.manifest, request)
    return replace(binding, entry=entry)


def _located(store: Store, path: StrPath | Table, role: str) -> str:
    """Return the path's URL, after checking that it exists and that the store will not write into it."""
    of_table = table_url(path)
    url = of_table or store.get_full_path(urls.unescaped(path))
    store_checks.check_credentials(None, store, url)
    store_checks.check_outside(store, [url])
    if of_table is None and not store.exists(url):
        shown = urls.redact(url)
        advice = pattern_advice(shown, f"use fit(spark.read.parquet({shown!r}))") or (
            "Give fit_on_parquet or the store the path of existing Parquet (train_path=, val_path=), or call "
            "fit_on_parquet inside `with prepare_data(...)`."
        )
        raise ValueError(f"There is no {role} data at {shown}. {advice}")
    return url


def _open_paths(
    store: Store,
    train_path: StrPath | Table,
    train_url: str,
    val_path: StrPath | Table | None,
    request: DataRequest,
    filters: Filters,
    held: contextlib.ExitStack,
) -> PreparedData:
    """Open both sets. If one folder holds the other, or links to its files, it is opened without those."""
    open_set = functools.partial(_open, store, request=request, filters=filters, held=held)
    val_url = None if val_path is None else _located(store, val_path, "validation")
    val: Dataset | None
    if val_url is not None and urls.contains(val_url, train_url):
        train = open_set(train_path, train_url, "train")
        # A user who names one folder twice is asking for the metrics of the training rows.
        val = open_set(val_path, val_url, "val", other=None if urls.contains(train_url, val_url) else train)
    else:
        val = None if val_url is None else open_set(val_path, val_url, "val")
        train = open_set(train_path, train_url, "train", other=val)
    return PreparedData(train, val, train_url, val_url, parquet_metadata(train.columns))


def _open(
    store: Store,
    given: StrPath | Table,
    url: str,
    split: str,
    request: DataRequest,
    filters: Filters,
    held: contextlib.ExitStack,
    other: Dataset | None = None,
) -> Dataset:
    if name := catalog.name_in(store, url):
        with contextlib.suppress(OSError):  # The store may be read-only for this user.
            held.enter_context(catalog.lease(store, name))
    taken = set() if other is None else set(real_paths(other.groups.storage, other.paths))
    try:
        dataset = open_files(
            url if table_url(given) is None else given,
            request.columns,
            request.options,
            options_for(store, url),
            without=taken,
            filters=filters,
            pinned=request.pinned.get(split),
        )
    except NoFilesError:
        raise ValueError(
            f"Every file under {urls.redact(url)} also belongs to {urls.redact(str(other and other.url))}, "
            "so the fit would validate on its training rows. Give train_path and val_path separate files."
        ) from None
    table = dataset.groups.table
    if request.reads_folders and (table is not None or has_filters(filters)):
        raise ValueError(
            f"The data_module reads whole folders, so it would take every row under {urls.redact(url)}, "
            "whatever filters or a table's log say. Load the rows with Spark and use fit(df)."
        )
    if table is not None and table.version == request.pinned.get(split):
        Screen(logger, request.verbose).say(f"The run is unfinished, so it goes on with {table.version}.")
    if not request.allow_ragged:
        require_rectangular(dataset)
        for name, column in dataset.columns.items():
            if is_nested(column.stored_type):
                raise struct_error(name, column.stored_type)
    return dataset


def _with_validation(
    data: PreparedData, request: DataRequest, binding: Binding | None, filters: Filters
) -> PreparedData:
    """Keep a validation set of its own apart from the training rows, or else split those as asked."""
    if data.val is not None and data.val_url is not None:
        val = values.like_training(data.train, data.val, request)
        train = _without_flagged_rows(data.train, request, binding)
        nested = visible_path(data.train_url, data.val_url) or visible_path(data.val_url, data.train_url)
        data = replace(data, train=train, val=val, is_partial=bool(nested) or train is not data.train)
    elif request.validation:
        train, val = data.train.split(request.validation, request.seed)
        data = replace(data, train=train, val=val, is_split_by_fraction=isinstance(request.validation, float))
    for role, dataset in (("training", data.train), ("validation", data.val)):
        if dataset is not None and not dataset.num_rows:
            chosen = f"filters={filters!r}, " if has_filters(filters) else ""
            raise ValueError(
                f"The {role} set from {urls.redact(str(dataset.url))} is empty, with {chosen}validation="
                f"{request.validation!r} and on_null={request.options.on_null!r}. It needs at least one row."
            )
    return data


def _without_flagged_rows(train: Dataset, request: DataRequest, binding: Binding | None) -> Dataset:
    """Drop the training rows that a validation column flags, when validation has data of its own."""
    column, staged_by = request.validation, binding.plan.request.validation if binding else None
    if not isinstance(column, str) or (isinstance(staged_by, str) and matching_names(column, [staged_by])):
        return train
    if matching_names(column, train.groups.schema.names):
        rest, flagged = train.split(column, request.seed)
        return rest if flagged.num_rows else train
    if binding and matching_names(column, binding.plan.frame_columns):
        raise ValueError(
            f"validation={column!r} flags rows that must not be trained on, but prepare_data was given "
            f"validation={staged_by!r} and did not stage that column. Pass validation={column!r} to "
            "prepare_data too."
        )
    return train


def _existing(store: Store, path: str) -> str | None:
    """Return `path`, unless it is absent or a folder with no data in it."""
    fs, name = access.locate(store, path)
    if files.is_file(fs, name):
        return path
    return path if any(not entry.startswith(("_", ".")) for entry in files.children(fs, name)) else None
