"""Arrow arrays that hold structs or maps: their fields, and their conversion to another type.

A map counts as a list of structs with the fields `key` and `value`. Spark's vectors are not structs here.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_loaders.decode.arrow import (
    as_arrow,
    element_type,
    entry_type,
    is_list,
    is_nested,
    is_struct,
    list_lengths,
    null_mask,
    storage_array,
)


def as_lists(array: pa.Array) -> pa.Array:
    """A map array as lists of its entries, without a copy. Few of Arrow's kernels take maps."""
    array = storage_array(array)
    if not pa.types.is_map(array.type):
        return array
    entries = array.values
    return pa.Array.from_buffers(
        pa.list_(entries.type), len(array), array.buffers()[:2], offset=array.offset, children=[entries]
    )


def fields_of(array: pa.Array) -> dict[str, pa.Array]:
    """Each field of structs, null where its struct is. A field of lists of structs is lists of that field."""
    lists = as_lists(array)
    if is_list(lists.type):
        inner = fields_of(lists.flatten())
        fields = [_with_items(lists, items, pa.large_list(items.type)) for items in inner.values()]
        return dict(zip(("key", "value") if pa.types.is_map(array.type) else inner, fields, strict=True))
    return dict(zip((field.name for field in lists.type), lists.flatten(), strict=True))


def field_at(array: pa.Array, path: Sequence[str]) -> pa.Array:
    for name in path:
        array = fields_of(array)[name]
    return array


def recast(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    """Cast an array. Fields are matched by position, since a table's files may have other names for them."""
    if array.type == wanted:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), wanted)
    array = as_lists(array)
    if pa.types.is_struct(wanted):
        fields = [recast(array.field(index), each.type) for index, each in enumerate(wanted)]
        return pa.StructArray.from_arrays(fields, fields=list(wanted), mask=array.is_null())
    if is_nested(wanted):
        item = entry_type(wanted) if pa.types.is_map(wanted) else wanted.value_type
        return _with_items(array, recast(array.flatten(), item), wanted)
    return array.cast(options=pc.CastOptions(wanted, allow_time_truncate=True))


def fill_fields(array: pa.Array, fill: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Make null lists and maps empty, and have `fill` fill the rest. Maps come back as lists."""
    array = as_lists(array)
    if is_list(array.type):
        items = fill_fields(array.flatten(), fill)
        return _with_items(array, items, pa.large_list(items.type), keeps_nulls=False)
    if is_struct(array.type):
        fields = [fill_fields(each, fill) for each in array.flatten()]
        return pa.StructArray.from_arrays(fields, [field.name for field in array.type])
    return fill(array) if array.null_count else array


def _with_items(lists: pa.Array, items: pa.Array, kind: pa.DataType, *, keeps_nulls: bool = True) -> pa.Array:
    """Lists or maps of the same lengths, with `items` in place of `lists.flatten()`."""
    offsets = np.zeros(len(lists) + 1, np.int64 if pa.types.is_large_list(kind) else np.int32)
    offsets[1:] = np.cumsum(list_lengths(lists))
    valid = as_arrow(~null_mask(lists)).buffers()[1] if keeps_nulls and lists.null_count else None
    return pa.Array.from_buffers(kind, len(lists), [valid, pa.py_buffer(offsets)], children=[items])


def leaf_types(name: str, data_type: pa.DataType) -> dict[str, pa.DataType]:
    """The type of the innermost values of each field at any depth, by its dotted name.

    Raises:
        ValueError: A struct has no fields, or two of one name.
    """
    element, _ = element_type(data_type)
    if not is_nested(element):
        return {name: element}
    fields = list(entry_type(element) if pa.types.is_map(element) else element)
    if not 0 < len({field.name for field in fields}) == len(fields):
        raise ValueError(f"Column {name!r} is {data_type}, and a dict needs fields whose names differ.")
    return {
        leaf: kind
        for field in fields
        for leaf, kind in leaf_types(f"{name}.{field.name}", field.type).items()
    }


def nested_unit(data_type: pa.DataType) -> str:
    """Describe which fields of a nested type count days or microseconds, which their numbers do not show."""
    units = [
        f"{name[1:]} in {'days' if pa.types.is_date(kind) else 'microseconds'}"
        for name, kind in sorted(leaf_types("", data_type).items())
        if pa.types.is_temporal(kind)
    ]
    return f"struct with {', '.join(units) or 'no dates or times'}"


def check_field_options(argument: str, named: Iterable[str], read: Collection[str]) -> None:
    """Refuse an option for a field that is read only as a part of its struct, where it would do nothing."""
    for name in (name for name in named if name not in read):
        if whole := [each for each in read if name.startswith(f"{each}.")]:
            raise ValueError(
                f"{argument} names the field {name!r}, but {whole[0]!r} is read as a whole. Read the field "
                f"as a column of its own{f', or give {whole[0]!r} one entry' * (argument == 'on_null')}."
            )
