"""Decides whether a fit may resume its run, and keeps an unfinished run's dataset so that it can.

A run's record holds a small sample of each dataset's rows, by which a later fit can recognise them.
"""

from __future__ import annotations

import base64
import hashlib
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from data_loaders import Dataset, Transformation, ValidationReader
from data_loaders.decode.hashing import hashed
from data_loaders.decode.kinds import TEXTS, doubles, kind_of
from data_loaders.decode.structs import cells_of
from data_loaders.parquet.filters import KeptRows
from data_loaders.parquet.row_groups import RowGroups, TableVersion
from data_loaders.storage import urls
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runs.signature import built_signature, check_signature
from horovod_spark_ext.staging.cache import catalog
from horovod_spark_ext.staging.request import DataRequest, PreparedData

Hashes = npt.NDArray[np.uint64]

_LEAST_ROWS = 512
_MOST_ROWS = 4096
_MOST_BYTES = 16 << 20
_ROW_GROUPS = 8
# A new split moves about this many of the sampled rows, so that it is all but certain to be noticed.
_EXPECTED_MOVES = 8
# If fewer of the sampled rows recur, the data is new, and those that do recur are coincidences.
_LEAST_OVERLAP = 0.1
_FIRST_ROWS = 64
# The most that is read for a checksum. Each file counts as at least one block, since opening it takes time.
_LOCAL_CHECKSUM_BYTES, _REMOTE_CHECKSUM_BYTES = 1 << 30, 32 << 20
_BLOCK_BYTES = 1 << 20
_ODD = np.uint64(0x9E3779B97F4A7C15)
# The record is read before every checkpoint, so it must stay small however often the data changes.
_MOST_SAMPLES = 8


def with_signature(run: Run, signature: Mapping[str, str]) -> Run:
    """The run with this fit's signature. Raises if its checkpoint was trained with another."""
    earlier = run.signature or {}  # A record of format version 1 or 2 has none.
    if earlier and signature.keys() - earlier.keys():  # The last fit's workers may have built its network.
        earlier = built_signature(run) | earlier
    check_signature(run, earlier, signature)
    return replace(run, signature=dict(signature))


def pinned_versions(run: Run) -> dict[str, TableVersion]:
    """The versions of the tables that an interrupted fit began on, by "train" and "val"."""
    tables = run.row_samples[-1].get("tables") if run.is_interrupted and run.row_samples else None
    return {split: TableVersion(**fields) for split, fields in (tables or {}).items()}


def resumed_validation(run: Run, *, has_frame: bool) -> dict[str, Any] | None:
    """The staged validation frame of an interrupted fit. Raises if only one of the two fits has a frame."""
    if not (run.is_interrupted and run.row_samples):
        return None
    staged: dict[str, Any] | None = run.row_samples[-1].get("validation_frame")
    if has_frame != (staged is not None):
        raise ValueError(
            f"Run {run.run_id!r} was interrupted, and it began {'without' if has_frame else 'with'} a "
            "DataFrame in validation. Give it the same validation to finish it, or choose another run_id."
        )
    return staged


def with_rows(run: Run, data: PreparedData, request: DataRequest, *, is_named: bool) -> Run:
    """The run with a record of this fit's rows. Raises if they cannot follow the run's earlier rows."""
    if not run.store.saving_runs():
        return run
    columns = list(dict.fromkeys([*request.feature_cols, *request.label_cols]))
    # A checksum reads the files. An unnamed run is rarely resumed, and neither staged files nor a table's
    # ever change, so they go without.
    checksum = is_named and data.staged is None and data.train.groups.table is None
    sample = RowSample.of(data.train, data.val, columns, run.fit_number, checksum=checksum)
    sample = replace(sample, validation_frame=data.staged_validation)
    # A fit that left no checkpoint has left no trace of its rows in the weights.
    last_fit = run.fit_number if run.is_interrupted else run.fit_number - 1
    earlier = [RowSample(**each) for each in run.row_samples if each["fit_number"] <= last_fit]
    if not earlier or (difference := sample.difference_from(earlier[-1])):
        if earlier and run.is_interrupted:
            raise ValueError(
                f"Run {run.run_id!r} was interrupted, and the rows at {urls.redact(data.train_url)} are not "
                f"those that it began with: {difference}. Give it the same data and settings to finish it, "
                "or choose another run_id."
            )
        if (
            data.val is not None
            and data.is_split_by_fraction
            and (any(map(sample.is_resized, earlier)) or _has_moved_rows(earlier, data.train, data.val))
        ):
            raise ValueError(
                f"Run {run.run_id!r} has trained on rows that validation={request.validation} now sets "
                "aside, or is likely to, so its validation metrics would be too good. A fraction splits the "
                "rows anew whenever the data or the seed changes. Mark rows that the run has not trained on "
                "in a column and pass its name as validation, or pass val_path, or choose another run_id."
            )
        run = replace(run, repeats_rows=False if earlier else None)
        earlier.append(sample)
    else:
        if earlier[-1].val_digest is not None or sample.val_digest is None:
            run = replace(run, repeats_rows=earlier[-1].val_digest == sample.val_digest)
        earlier[-1] = replace(sample, fit_number=earlier[-1].fit_number)
    return replace(run, dataset=data.staged, row_samples=[each.stored() for each in earlier[-_MOST_SAMPLES:]])


@contextmanager
def keeping_dataset(run: Run, *, is_named: bool) -> Iterator[None]:
    """Protect the run's staged datasets from eviction until the run has finished.

    The protection stays if the block fails after a checkpoint, or if the driver is killed. Only a run that
    the user named gets it, because others are rarely resumed and would fill the store.
    """
    frame = run.row_samples[-1].get("validation_frame") if run.row_samples else None
    datasets = list(filter(None, [run.dataset, frame]))
    if not datasets or not is_named or not run.store.saving_runs():
        yield
        return
    for dataset in datasets:
        catalog.keep(run.store, dataset["name"], run.run_id)
    has_finished = False
    try:
        yield
        has_finished = True
    finally:
        with suppress(OSError):  # It must hide neither the model nor the fit's own error.
            if has_finished or not run.has_progress():
                catalog.let_go(run.store, run.run_id)


@dataclass(frozen=True)
class RowSample:
    """What the run's record keeps of a dataset. It holds hashes, and no value of any row.

    Attributes:
        fit_number: The first of the run's fits that read these rows.
        digest: Differs if the rows, their files or their split differ, and does not depend on any path.
        hashes: Those of some training rows, in Base64.
        columns: The columns that were hashed.
        checksum: Of all the files' bytes, if they were read. It shows an edit that keeps every size.
        paths, versions: Digests of where the files were, and of their ETags or else their times.
        val_digest: Of the sizes and the first rows of the validation data.
        rows: The number of training rows.
        tables: The `TableVersion` of each set that is a table, by "train" and "val".
        validation_frame: The `PreparedData.staged_validation`.
    """

    fit_number: int
    digest: str
    hashes: str
    columns: list[str]
    checksum: int | None = None
    paths: str | None = None
    versions: str | None = None
    val_digest: str | None = None
    rows: int | None = None
    tables: dict[str, dict[str, Any]] | None = None
    validation_frame: dict[str, Any] | None = None

    @classmethod
    def of(
        cls, train: Dataset, val: Dataset | None, columns: Sequence[str], fit_number: int, *, checksum: bool
    ) -> RowSample:
        """Hash the first rows of a few row groups. With ``checksum``, also read all the files if small."""
        wanted = 0 if val is None else math.ceil(_EXPECTED_MOVES * train.num_rows / val.num_rows)
        rows = min(max(wanted, _LEAST_ROWS), _rows_that_fit(train))
        groups = np.flatnonzero(train.group_rows)
        groups = groups[np.linspace(0, len(groups) - 1, min(len(groups), _ROW_GROUPS)).astype(int)]
        shapes, sampled = _fixed_shapes(train, columns), []
        for group in groups:
            alone = replace(train, group_rows=train.group_rows * (np.arange(len(train.group_rows)) == group))
            sampled.append(_hashed(shapes, alone.head(math.ceil(rows / len(groups))))["hash"])
        hashes = base64.b64encode(np.concatenate(sampled).astype("<u8").tobytes()).decode()
        files = train.groups
        chosen = [repr(rule) for rule in train.filters if isinstance(rule, KeptRows)]
        digest = catalog.digest([[train.row_group_rows, files.file_sizes.tolist(), *chosen], hashes])
        # The rest of a version, such as the inode, also changes when a disk is mounted again.
        versions = catalog.digest([version and version.partition("|")[0] for version in files.versions])
        total = _checksum(files) if checksum else None
        paths, val_digest = catalog.digest(files.paths), None
        if val is not None:
            first = _hashed(shapes, val.head(math.ceil(rows / _ROW_GROUPS)))["hash"].tolist()
            val_digest = catalog.digest([val.row_group_rows, val.groups.file_sizes.tolist(), first])
        layouts = {"train": files.table, "val": None if val is None else val.groups.table}
        tables = {split: asdict(table.version) for split, table in layouts.items() if table is not None}
        return cls(
            fit_number,
            digest,
            hashes,
            list(columns),
            total,
            paths,
            versions,
            val_digest,
            train.num_rows,
            tables,
        )

    def stored(self) -> dict[str, Any]:
        """The fields for the run's record. The last two are there only if the run has a use for them."""
        rare = ("tables", "validation_frame")
        return {name: value for name, value in asdict(self).items() if name not in rare or value}

    @property
    def row_hashes(self) -> Hashes:
        return np.frombuffer(base64.b64decode(self.hashes), "<u8")

    def is_resized(self, earlier: RowSample) -> bool:
        """Whether this table begins with the earlier one's rows, and has more or fewer.

        A fraction then moves some rows of the split, but too few for a sample to be sure to hold one.
        """
        ours, theirs = (each.row_hashes[:_FIRST_ROWS].tolist() for each in (self, earlier))
        # Rows that repeat, or that do not follow each other in both tables, may be shared by chance.
        shared = set(pairwise(ours)) & set(pairwise(theirs))
        is_same_table = 2 * len(shared) > len(ours) and len(set(ours)) > 0.9 * len(ours)
        return is_same_table and earlier.rows not in (None, self.rows)

    def difference_from(self, earlier: RowSample) -> str | None:
        """Why these rows cannot be taken for the earlier ones, if they cannot."""
        if (was := (earlier.tables or {}).get("train")) not in (None, (self.tables or {}).get("train")):
            return f"they were in {TableVersion(**was)} with the id {was['table_id']}"
        has_checksums = None not in (self.checksum, earlier.checksum)
        if self.digest != earlier.digest or (has_checksums and self.checksum != earlier.checksum):
            return "the files, or their split for validation, differ"
        if not has_checksums and self.paths == earlier.paths and self.versions != earlier.versions:
            return "the files have been written again (if with the same rows, pass a link to them or a copy)"
        return None


def _checksum(files: RowGroups) -> int | None:
    most = _LOCAL_CHECKSUM_BYTES if files.storage.is_local else _REMOTE_CHECKSUM_BYTES
    if np.maximum(files.file_sizes, _BLOCK_BYTES).sum() > most:
        return None
    checksum = 0
    for path, size in zip(files.paths, files.file_sizes.tolist(), strict=True):
        with files.storage.open(path, size) as file:
            while block := file.read(_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
    return checksum


def _has_moved_rows(samples: Sequence[RowSample], train: Dataset, val: Dataset) -> bool:
    """Whether rows that earlier fits trained on are now validation rows. It may read both datasets once.

    A row that is also still a training row has not moved: data may hold the same row many times.
    """
    samples = [each for each in samples if each.columns == samples[-1].columns]
    if not samples or not set(samples[0].columns) <= set(train.columns):
        return False
    earlier = [each.row_hashes for each in samples]
    found_in = partial(_found_in, wanted=np.unique(np.concatenate(earlier)), columns=samples[0].columns)
    if not (in_val := found_in(val)):
        return False
    in_train = found_in(train)
    return any(
        each & (in_val - in_train) and len(each & (in_val | in_train)) >= _LEAST_OVERLAP * len(each)
        for each in (set(hashes.tolist()) for hashes in earlier)
    )


def _found_in(dataset: Dataset, wanted: Hashes, columns: Sequence[str]) -> set[int]:
    found: set[int] = set()
    hashing = Transformation(batch_fn=partial(_hashed, _fixed_shapes(dataset, columns)))
    with ValidationReader(dataset, batch_size=_rows_that_fit(dataset), transformation=hashing) as reader:
        for (hashes,) in islice(reader, reader.steps):
            found.update(hashes[np.isin(hashes, wanted)].tolist())
    return found


def _rows_that_fit(dataset: Dataset) -> int:
    return min(_MOST_ROWS, max(1, int(_MOST_BYTES / max(dataset.row_bytes, dataset.avg_row_size, 1))))


def _fixed_shapes(dataset: Dataset, columns: Sequence[str]) -> dict[str, bool]:
    return {
        name: None not in dataset.columns[name].shape and not dataset.columns[name].form for name in columns
    }


def _hashed(has_fixed_shape: Mapping[str, bool], batch: Mapping[str, Any]) -> dict[str, Hashes]:
    """A hash for each row, which is the same whatever rows share its batch."""
    total: Any = np.uint64(0)
    for name, is_fixed in has_fixed_shape.items():
        if isinstance(values := batch[name], pa.Array):  # It is to be encoded.
            values = doubles(hashed(name, values, 2**52) if kind_of(values.type) in TEXTS else values)
        if is_fixed and values.dtype.kind in "biuf":
            words = values.astype(np.float64).reshape(len(values), -1).view(np.uint64)
            places = np.arange(1, words.shape[1] + 1, dtype=np.uint64)
            hashes = _mixed(words + places * _ODD).sum(axis=1, dtype=np.uint64)
        else:
            digests = (
                hashlib.blake2b(_cell_bytes(cell), digest_size=8).digest() for cell in cells_of(values)
            )
            hashes = np.frombuffer(b"".join(digests), "<u8")
        total = _mixed(total + hashes)
    return {"hash": total}


def _mixed(words: Hashes) -> Hashes:
    words = (words ^ (words >> np.uint64(32))) * _ODD
    words = (words ^ (words >> np.uint64(29))) * _ODD
    return words ^ (words >> np.uint64(32))


def _cell_bytes(cell: Any) -> bytes:
    if isinstance(cell, Mapping):
        cell = list(cell.values())
    if isinstance(cell, np.ndarray) and cell.dtype.kind != "O":
        return cell.tobytes()
    if isinstance(cell, np.ndarray | list | tuple):
        return b"".join(map(_cell_bytes, cell))
    return cell if isinstance(cell, bytes) else str(cell).encode()
