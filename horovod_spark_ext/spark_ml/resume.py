"""Decides whether a fit may resume its run, and keeps an unfinished run's dataset so that it can."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace

from data_loaders.storage import urls
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runs.row_sample import RowSample, has_moved_rows
from horovod_spark_ext.staging import catalog
from horovod_spark_ext.staging.request import DataRequest, PreparedData

# The record is read before every checkpoint, so it must stay small however often the data changes.
_MOST_SAMPLES = 8
_QUOTED_CHARACTERS = 160
_NEW_RUN = (
    "To go on from its weights all the same, give the earlier fit's network to a fit with another run_id."
)


def with_signature(run: Run, signature: Mapping[str, str]) -> Run:
    """The run with this fit's signature. Raises if its checkpoint was trained with another."""
    earlier = run.signature or {}  # A record of format version 1 or 2 has none.
    differences = [
        _difference(name, earlier[name], text)
        for name, text in signature.items()
        if earlier.get(name, text) != text
    ]
    if differences and run.has_checkpoint():
        raise ValueError(
            f"run_id {run.run_id!r} holds the checkpoint of another network or objective, which would "
            f"replace this fit's: {'; '.join(differences)}. Choose another run_id. {_NEW_RUN}"
        )
    return replace(run, signature=dict(signature))


def with_rows(run: Run, data: PreparedData, request: DataRequest, *, is_named: bool) -> Run:
    """The run with a record of this fit's rows. Raises if they cannot follow the run's earlier rows."""
    if not run.store.saving_runs():
        return run
    columns = list(dict.fromkeys([*request.feature_cols, *request.label_cols]))
    # A checksum reads the files. An unnamed run is rarely resumed and staged files never change, so they
    # go without.
    checksum = is_named and data.staged is None
    sample = RowSample.of(data.train, data.val, columns, run.fit_number, checksum=checksum)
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
            and (any(map(sample.is_resized, earlier)) or has_moved_rows(earlier, data.train, data.val))
        ):
            raise ValueError(
                f"Run {run.run_id!r} has trained on rows that validation={request.validation} now sets "
                "aside, or is likely to, so its validation metrics would be too good. A fraction splits the "
                "rows anew whenever the data or the seed changes. Mark rows that the run has not trained on "
                "in a column and pass its name as validation, or pass val_path, or choose another run_id."
            )
        earlier.append(sample)
    else:
        run = replace(
            run, repeats_rows=data.staged is not None and earlier[-1].val_digest == sample.val_digest
        )
        earlier[-1] = replace(sample, fit_number=earlier[-1].fit_number)
    return replace(run, dataset=data.staged, row_samples=[asdict(each) for each in earlier[-_MOST_SAMPLES:]])


def _difference(name: str, there: str, here: str) -> str:
    """Long texts, such as lists of layers, are quoted from just before the place where they part."""
    is_long = max(len(there), len(here)) > _QUOTED_CHARACTERS
    pairs = enumerate(zip(there, here, strict=False))
    shared = next((index for index, (old, new) in pairs if old != new), min(len(there), len(here)))
    start = max(shared - _QUOTED_CHARACTERS // 4, 0) if is_long else 0
    stop = start + _QUOTED_CHARACTERS
    there, here = (
        "..." * bool(start) + text[start:stop] + "..." * (len(text) > stop) for text in (there, here)
    )
    return f"{name} is {there} there, and {here} here"


@contextmanager
def keeping_dataset(run: Run, *, is_named: bool) -> Iterator[None]:
    """Protect the run's staged dataset from eviction until the run has finished.

    The protection stays if the block fails after a checkpoint, or if the driver is killed. Only a run that
    the user named gets it, because others are rarely resumed and would fill the store.
    """
    if run.dataset is None or not is_named or not run.store.saving_runs():
        yield
        return
    catalog.keep(run.store, run.dataset["name"], run.run_id)
    has_finished = False
    try:
        yield
        has_finished = True
    finally:
        with suppress(OSError):  # It must hide neither the model nor the fit's own error.
            if has_finished or not run.has_progress():
                catalog.let_go(run.store, run.run_id)
