"""The arguments that `make_reader` and `make_batch_reader` share, and the files and fields they select."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.fs

from data_loaders.arguments import optional_whole_number, whole_number
from data_loaders.decode.arrow import element_type
from data_loaders.parquet.dataset import Dataset, is_encoded
from data_loaders.parquet.opening import open_files
from data_loaders.petastorm._conversion import inferred_field
from data_loaders.petastorm.predicates import PredicateBase
from data_loaders.petastorm.transform import TransformSpec
from data_loaders.petastorm_format.codecs import UnischemaField
from data_loaders.petastorm_format.errors import PetastormMetadataError
from data_loaders.petastorm_format.unischema import Unischema, name_of
from data_loaders.reading.pools import check_pool

Urls = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Fields = Iterable[UnischemaField | str] | None

_NO_CACHE = "this reader keeps no disk cache"
# Why each has no effect, and the values that ask for nothing.
_WITHOUT_EFFECT: dict[str, tuple[str, tuple[Any, ...]]] = {
    "hdfs_driver": ("pyarrow has only libhdfs", ("libhdfs",)),
    "pyarrow_serialize": ("results are always pickled", (False,)),
    "zmq_copy_buffers": ("ZeroMQ is not used", (True,)),
    "convert_early_to_numpy": ("the workers always convert", (False,)),
    "shard_seed": ("shards are fixed, and seed orders them", ()),
    "cache_type": (_NO_CACHE, ("null",)),
    "cache_location": (_NO_CACHE, ()),
    "cache_size_limit": (_NO_CACHE, ()),
    "cache_row_size_estimate": (_NO_CACHE, ()),
    "cache_extra_settings": (_NO_CACHE, ()),
}


@dataclass(frozen=True)
class ReaderOptions:
    """A Petastorm-style reader's options, with their defaults and checks. `make_reader` describes them."""

    schema_fields: Fields = None
    reader_pool_type: str = "thread"
    workers_count: int = 10
    results_queue_size: int = 50
    seed: int | None = None
    shuffle_rows: bool = False
    shuffle_row_groups: bool = True
    shuffle_row_drop_partitions: int = 1
    predicate: PredicateBase | None = None
    filters: Sequence[Any] | None = None
    num_epochs: int | None = 1
    cur_shard: int | None = None
    shard_count: int | None = None
    transform_spec: TransformSpec | None = None
    storage_options: Mapping[str, Any] | None = None
    filesystem: Any = None

    @classmethod
    def of(cls, **arguments: Any) -> "ReaderOptions":
        """Build the options from keywords, with a warning for each of Petastorm's that has no effect here."""
        if arguments.pop("rowgroup_selector", None) is not None:
            raise ValueError("rowgroup_selector is not offered. Choose rows with predicate or filters.")
        for name in _WITHOUT_EFFECT:
            warn_if_set(name, arguments.pop(name, None))
        known = [option.name for option in fields(cls)]
        if unknown := sorted(arguments.keys() - known):
            raise TypeError(f"A reader takes no argument {unknown[0]!r}. It takes {', '.join(known)}.")
        return cls(**arguments)

    def __post_init__(self) -> None:
        check_pool(self.reader_pool_type, self.workers_count)
        for name in ("results_queue_size", "shuffle_row_drop_partitions"):
            whole_number(name, getattr(self, name), 1)
        for name, minimum in (("num_epochs", 1), ("shard_count", 1), ("cur_shard", 0), ("seed", -(2**63))):
            optional_whole_number(name, getattr(self, name), minimum)
        shard, count = self.cur_shard, self.shard_count
        if (shard is None) != (count is None) or (shard or 0) >= (count or 1):
            raise ValueError(
                f"Pass cur_shard and shard_count together, with cur_shard below shard_count; got {shard} "
                f"and {count}."
            )
        if isinstance(self.schema_fields, str | UnischemaField) or not isinstance(
            self.schema_fields, Iterable | None
        ):
            raise ValueError(
                f"schema_fields must be a list of fields or patterns, or None; got {self.schema_fields!r}. "
                "N-grams are not offered."
            )
        if not isinstance(self.transform_spec, TransformSpec | None):
            raise ValueError(
                f"transform_spec must be a TransformSpec; got {self.transform_spec!r}. "
                "Wrap a function as TransformSpec(function)."
            )


def warn_if_set(argument: str, value: Any) -> None:
    reason, neutral = _WITHOUT_EFFECT[argument]
    if value is not None and value not in neutral:
        warnings.warn(f"{argument} has no effect: {reason}.", stacklevel=4)


def open_stored(urls: Urls, storage_options: Mapping[str, Any] | None, filesystem: Any = None) -> Dataset:
    """Open every column, whatever its type or nulls. A `filesystem` overrides `storage_options`."""
    if isinstance(filesystem, fsspec.AbstractFileSystem):
        texts = [os.fspath(url) for url in ([urls] if isinstance(urls, str | os.PathLike) else urls)]
        urls = [url if "://" in url else filesystem.unstrip_protocol(url) for url in texts]
        storage_options = filesystem.storage_options
    elif not isinstance(filesystem, pyarrow.fs.LocalFileSystem | None):
        raise ValueError(
            f"filesystem must be an fsspec file system; got a {type(filesystem).__name__}. "
            "Pass a full URL and storage_options instead."
        )
    return open_files(urls, storage_options=storage_options, check=False, repeats=True)


def dataset_schema(dataset: Dataset, batched: bool) -> Unischema:
    """The stored Unischema for a reader of rows. A batch reader gives columns as Parquet has them."""
    stored = dataset.arrow_schema
    if dataset.unischema is None:
        return Unischema("inferred_schema", map(inferred_field, stored))
    # A single file of a partitioned dataset is read without the folders above it.
    names = [name for name in dataset.unischema.fields if name in stored.names]
    if not names:
        raise PetastormMetadataError(
            f"The Petastorm schema of {dataset.url} has the fields {list(dataset.unischema.fields)}, but its "
            f"files have {stored.names}. Write the dataset again, or remove its _common_metadata file."
        )
    if not batched:
        return Unischema(name_of(dataset.unischema), [dataset.unischema.fields[name] for name in names])
    return Unischema(name_of(dataset.unischema), [inferred_field(stored.field(name)) for name in names])


def chosen_schema(dataset: Dataset, schema: Unischema, wanted: Fields, batched: bool) -> Unischema:
    """The fields that `wanted` selects. By default these are all but the structs and maps."""
    stored = dataset.arrow_schema
    wanted = list(wanted or ())
    if not wanted:
        nested = [
            name for name in schema.fields if pa.types.is_nested(element_type(stored.field(name).type)[0])
        ]
        if nested:
            warnings.warn(
                f"Leaving out the struct and map columns {nested}. Name them in schema_fields to get them as "
                "Python objects.",
                stacklevel=4,
            )
        chosen = Unischema(name_of(schema), [f for name, f in schema.fields.items() if name not in nested])
    else:
        chosen = schema.create_schema_view(wanted)
    if not chosen.fields:
        raise ValueError(f"schema_fields={wanted} leaves none of {list(schema.fields)} in {dataset.url}.")
    if batched and dataset.unischema is not None:
        declared = dataset.unischema.fields
        if encoded := [name for name in chosen.fields if is_encoded(stored.field(name).type, declared[name])]:
            warnings.warn(
                f"make_batch_reader gives the columns {encoded} as encoded bytes. make_reader decodes them.",
                stacklevel=4,
            )
    return chosen
