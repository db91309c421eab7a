"""Opens Parquet that is already written, for `fit_on_parquet`. Nothing is written beside the user's files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from data_loaders import Column, Dataset
from data_loaders.decode.arrow import element_type, is_list, storage_array
from data_loaders.decode.columns import matching_names
from data_loaders.parquet.dataset import read_chunks, require_rectangular
from data_loaders.parquet.discovery import real_paths
from data_loaders.parquet.opening import NoFilesError, open_files
from data_loaders.parquet.row_groups import Footers
from data_loaders.storage import files, urls
from data_loaders.storage.filesystems import unescaped
from horovod_spark_ext.staging import catalog, handles, job, store_checks, values
from horovod_spark_ext.staging.manifest import Manifest
from horovod_spark_ext.staging.metadata import parquet_metadata
from horovod_spark_ext.staging.request import DataRequest, PreparedData
from horovod_spark_ext.staging.stage import open_staged, resumed_dataset
from horovod_spark_ext.staging.store_checks import check_credentials
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.access import StrPath, options_for
from horovod_spark_ext.stores.store import Store


@contextlib.contextmanager
def open_parquet(
    store: Store,
    request: DataRequest,
    dataset_idx: int | None = None,
    train_path: StrPath | None = None,
    val_path: StrPath | None = None,
) -> Iterator[PreparedData]:
    """Open existing Parquet for a fit, and lease it if it lies in the store's cache.

    Args:
        store: The store whose file system and options the paths use.
        request: The columns to read, and the split.
        dataset_idx: A handle from `prepare_data`. The default is that of any enclosing block.
        train_path: The training data. With neither this nor a handle, the store's data path is read.
        val_path: The validation data. Without it, `request.validation` selects the validation set that goes
            with the training data, or where there is none, a split of the training data.

    Yields:
        The datasets. Training never gets a file of the validation set, nor a row that a column flags.

    Raises:
        TypeError: A path is not the path of one file or folder.
        ValueError: The data is absent or empty, or does not suit the request.
    """
    for argument, given in (("train_path", train_path), ("val_path", val_path)):
        if not isinstance(given, str | os.PathLike | None):
            raise TypeError(
                f"{argument} must be the path of one file or folder, got a {type(given).__name__}. Give the "
                "folder that holds the files, or load them with Spark and use fit(df)."
            )
    if train_path is not None and dataset_idx is not None:
        raise ValueError(
            f"Pass train_path or dataset_idx, not both: got dataset_idx={dataset_idx!r} and a path."
        )
    if train_path is None and dataset_idx is None:
        dataset_idx = handles.innermost(store)
    with contextlib.ExitStack() as held:
        wants_val = request.validation is not None and val_path is None
        manifest = None
        if binding := handles.binding_of(store, dataset_idx):
            key = binding.name[: catalog.KEY_LENGTH]
            if found := resumed_dataset(store, key, binding.plan_digest, request, held, binding.query):
                binding = replace(binding, name=found[0], folders=catalog.split_folders(store, *found))
            manifest = _use(store, binding, request, held)
            train_url, val_url = binding.folders["train"], binding.folders.get("val") if wants_val else None
            train = open_staged(store, train_url, manifest, "train", request)
            val = open_staged(store, val_url, manifest, "val", request) if val_url else None
            if val_path is not None:
                val_url = _located(store, val_path, "validation")
                val = _open(store, val_url, request, held)
        else:
            path = store.get_train_data_path(dataset_idx) if train_path is None else train_path
            train_url = _located(store, path, "training")
            if wants_val and train_path is None:
                val_path = _existing(store, unescaped(store.get_val_data_path(dataset_idx)))
            val_url = None if val_path is None else _located(store, val_path, "validation")
            train, val = _open_apart(store, train_url, val_url, request, held)
        is_partial = val_url is not None and (_lies_in(train_url, val_url) or _lies_in(val_url, train_url))
        split_by = binding.validation if binding and val_path is None else None
        if val is not None:
            val = _like_training(train, val, request)
            unflagged = _without_flagged_rows(train, request, binding)
            train, is_partial = unflagged, is_partial or unflagged is not train
        elif request.validation:
            split_by = request.validation
            train, val = train.split(split_by, request.seed)
        _check_not_empty(train, val, request)
        staged = binding.metadata if binding else {}
        metadata = {
            name: dict(staged.get(name, entry)) for name, entry in parquet_metadata(train.columns).items()
        }
        origin = binding.origin() if binding else None
        is_random = val is not None and isinstance(split_by, float)
        data = PreparedData(
            train, val, train_url, val_url, metadata, dataset_idx, origin, is_partial, is_random
        )
        yield values.checked(data, request, binding.specs if binding else (), manifest)


def _use(
    store: Store, binding: handles.Binding, request: DataRequest, held: contextlib.ExitStack
) -> Manifest:
    manifest = held.enter_context(catalog.use(store, binding.name))
    if manifest is None:
        raise ValueError(
            f"The dataset at {urls.redact(catalog.folder_of(store, binding.name))} was evicted or has lost "
            "files since it was prepared. Call fit_on_parquet inside `with prepare_data(...)`."
        )
    # prepare_data lets arrays differ in length, and only now is it known whether this fit can take that.
    stored = [spec.name for spec in binding.specs]
    read = {match for name in request.columns for match in matching_names(name, stored)}
    pads = {
        match: size for name, size in request.options.pad_to.items() for match in matching_names(name, stored)
    }
    used = tuple(
        replace(spec, pad_to=spec.pad_to or pads.get(spec.name))
        for spec in binding.specs
        if spec.name in read
    )
    job.check_lengths(used, manifest.columns, request)
    job.report_values(manifest)
    return manifest


def _located(store: Store, path: StrPath, role: str) -> str:
    """Return the path's URL, after checking that it exists and that the store will not write into it."""
    url = store.get_full_path(unescaped(path))
    check_credentials(None, store, url)
    store_checks.check_outside(store, [url])
    if not store.exists(url):
        raise ValueError(
            f"There is no {role} data at {urls.redact(url)}. Give fit_on_parquet or the store the path of "
            "existing Parquet (train_path=, val_path=), or call fit_on_parquet inside `with "
            "prepare_data(...)`."
        )
    return url


def _lies_in(folder: str, url: str) -> bool:
    """Whether `url` is below `folder`, and under no name that readers skip."""
    below = urls.relative(folder, url)
    return bool(below) and not any(map(urls.is_hidden, str(below).split("/")))


def _open_apart(
    store: Store, train_url: str, val_url: str | None, request: DataRequest, held: contextlib.ExitStack
) -> tuple[Dataset, Dataset | None]:
    """Open both sets. If one folder holds the other, or links to its files, it is opened without those."""
    open_url = partial(_open, store, request=request, held=held)
    if val_url is None:
        return open_url(train_url), None
    if urls.contains(val_url, train_url):
        train = open_url(train_url)
        # A user who names one folder twice is asking for the metrics of the training rows.
        return train, open_url(val_url, other=None if urls.contains(train_url, val_url) else train)
    val = open_url(val_url)
    return open_url(train_url, other=val), val


def _open(
    store: Store, url: str, request: DataRequest, held: contextlib.ExitStack, other: Dataset | None = None
) -> Dataset:
    if name := catalog.name_in(store, url):
        with contextlib.suppress(OSError):  # The store may be read-only for this user.
            held.enter_context(catalog.lease(store, name))
    taken = set() if other is None else set(real_paths(other.groups.storage, other.paths))
    try:
        dataset = open_files(url, request.columns, request.options, options_for(store, url), without=taken)
    except NoFilesError:
        raise ValueError(
            f"Every file under {urls.redact(url)} also belongs to {urls.redact(str(other and other.url))}, "
            "so the fit would validate on its training rows. Give train_path and val_path separate files."
        ) from None
    if not request.allow_ragged:
        require_rectangular(dataset)
    return dataset


def _without_flagged_rows(train: Dataset, request: DataRequest, binding: handles.Binding | None) -> Dataset:
    """Drop the training rows that a validation column flags, when validation has data of its own."""
    column = request.validation
    if not isinstance(column, str):
        return train
    if binding and isinstance(binding.validation, str) and matching_names(column, [binding.validation]):
        return train
    if matching_names(column, train.groups.schema.names):
        rest, flagged = train.split(column, request.seed)
        return rest if flagged.num_rows else train
    if binding and matching_names(column, binding.frame_columns):
        raise ValueError(
            f"validation={column!r} flags rows that must not be trained on, but prepare_data was given "
            f"validation={binding.validation!r} and did not stage that column. Pass validation={column!r} to "
            "prepare_data too."
        )
    return train


def _existing(store: Store, path: str) -> str | None:
    """Return `path`, unless it is absent or a folder with no data in it."""
    fs, name = access.locate(store, path)
    has_data = fs.isfile(name) or any(not entry.startswith(("_", ".")) for entry in files.children(fs, name))
    return path if has_data else None


def _check_not_empty(train: Dataset, val: Dataset | None, request: DataRequest) -> None:
    for role, dataset in (("training", train), ("validation", val)):
        if dataset is not None and not dataset.num_rows:
            raise ValueError(
                f"The {role} set from {urls.redact(str(dataset.url))} is empty, with validation="
                f"{request.validation!r} and on_null={request.options.on_null!r}. It needs at least one row."
            )


def _like_training(train: Dataset, val: Dataset, request: DataRequest) -> Dataset:
    """Convert `val`'s dates and timestamps to `train`'s where that is exact, and refuse other differences."""
    for name, column in train.columns.items():
        other = val.columns[name]
        if (units := (_unit(column), _unit(other)))[0] != units[1]:
            is_convertible = set(units) == {"date", "timestamp"} and not request.reads_folders
            if not is_convertible or not _holds_dates(train if units[0] == "timestamp" else val, name):
                reason = ", and not every timestamp is a midnight in UTC" if is_convertible else ""
                raise ValueError(
                    f"Column {name!r} is {column.stored_type} in the training data and {other.stored_type} "
                    f"in the validation data{reason}. Write both with one type."
                )
            val = _read_as(val, name, column.stored_type)
        shapes = column.shape, other.shape
        known = [(a, b) for a, b in zip(*shapes, strict=False) if None not in (a, b)]
        # A transformation may even out lengths, but a length of 1 would be broadcast without an error.
        differs = any(a != b and (b == 1 or not request.allow_ragged) for a, b in known)
        if len(shapes[0]) != len(shapes[1]) or differs:
            raise ValueError(
                f"Column {name!r} has the shape {shapes[0]} in the training data and {shapes[1]} in the "
                "validation data. Write both with one shape, or pass pad_to."
            )
    return val


def _unit(column: Column) -> str:
    """Name the unit of the column's values once they are decoded."""
    if column.dtype.kind == "O":
        return "text"
    element = element_type(column.stored_type)[0]
    if pa.types.is_date(element):
        return "date"
    if pa.types.is_timestamp(element):
        return "timestamp"
    return "microseconds" if pa.types.is_temporal(element) else "number"


def _holds_dates(dataset: Dataset, name: str) -> bool:
    """Whether every timestamp is a midnight in UTC. Parquet does not tell in which zone dates were meant."""
    element = element_type(dataset.columns[name].stored_type)[0]
    if element.tz not in (None, "UTC"):
        return False
    footers: Footers = {}
    for group in range(len(dataset.row_group_rows)):
        for chunk in read_chunks(dataset, group, [name], footers):
            cells = storage_array(chunk[name])
            while is_list(cells.type):
                cells = cells.flatten()
            cells = cells.cast(pa.timestamp(element.unit))
            if not pc.floor_temporal(cells, unit="day").equals(cells):
                return False
    return True


def _read_as(dataset: Dataset, name: str, stored_type: pa.DataType) -> Dataset:
    """Change a column's stored type. Both readers then cast what the files hold to that type."""
    schema, stored = dataset.groups.schema, dataset.stored_names[name]
    schema = schema.set(schema.get_field_index(stored), pa.field(stored, stored_type))
    partitions = {
        key: cells.cast(stored_type) if key == stored else cells
        for key, cells in dataset.groups.partitions.items()
    }
    columns = {**dataset.columns, name: replace(dataset.columns[name], stored_type=stored_type)}
    return replace(
        dataset,
        groups=replace(dataset.groups, schema=schema, partitions=partitions),
        decoder=replace(dataset.decoder, columns=columns),
    )
