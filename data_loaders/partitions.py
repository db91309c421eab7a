"""Hive partition folders (`key=value`) as columns."""

from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from data_loaders.arrow_buffers import text_array
from data_loaders.discovery import DataFile

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_texts(files: Sequence[DataFile]) -> dict[str, list[str | None]]:
    """For each partition column, each file's value."""
    columns: dict[str, list[str | None]] = {}
    for index, file in enumerate(files):
        pairs = (folder.split("=", 1) for folder in file.folders if "=" in folder[1:])
        values = {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}
        if index and values.keys() != columns.keys():
            raise ValueError(
                f"{file.path} is partitioned by {list(values)}, but {files[0].path} by {list(columns)}. "
                "Every file of a dataset needs the same partition folders."
            )
        for key, value in values.items():
            columns.setdefault(key, []).append(value)
    return columns


def typed(texts: Sequence[str | None], *, keep_text: bool = False) -> pa.Array:
    """The values in the first type that holds them all, much as Spark infers it."""
    array = text_array(texts)
    distinct = {text.lower() for text in texts if text is not None}
    if keep_text or not distinct:
        return array
    if distinct <= {"true", "false"}:
        return array.cast(pa.bool_())
    candidates = [pa.date32(), pa.timestamp("us")]
    # Arrow also parses hexadecimal, and a float would round a whole number that int64 cannot hold.
    if all(text.removeprefix("-").isdigit() for text in distinct):
        candidates = [pa.int32(), pa.int64()]
    elif any(character.isdigit() for text in distinct for character in text):
        candidates.insert(0, pa.float64())
    for candidate in candidates:
        try:
            return array.cast(candidate)
        except pa.ArrowInvalid:
            continue
    return array
