"""Lists, shows and deletes a store's datasets and runs."""

from __future__ import annotations

import dataclasses
import datetime
import json
from collections.abc import Sequence
from typing import Any

from data_loaders.storage import urls
from horovod_spark_ext.runs import inventory
from horovod_spark_ext.runs.inventory import StoredRun
from horovod_spark_ext.staging import catalog
from horovod_spark_ext.staging.catalog import CachedDataset
from horovod_spark_ext.stores.store import Store

_LOG_LINES = 10


def list_all(store: Store, *, as_json: bool) -> int:
    datasets, runs = catalog.list_cached_datasets(store), inventory.list_runs(store)
    if as_json:
        print(_json({"datasets": list(map(_facts, datasets)), "runs": list(map(_facts, runs))}))
        return 0
    rows: list[Sequence[Any]] = [
        (each.name, each.train_rows, each.val_rows, _size(each.size_bytes), each.last_used, each.in_use)
        for each in datasets
    ]
    _print_table(("DATASET", "TRAIN ROWS", "VAL ROWS", "SIZE", "LAST USED", "IN USE"), rows)
    print()
    rows = [
        (each.run_id, each.framework, each.state, _size(each.size_bytes), each.last_used) for each in runs
    ]
    _print_table(("RUN", "FRAMEWORK", "STATE", "SIZE", "LAST USED"), rows)
    return 0


def show(store: Store, name: str, *, as_json: bool) -> int:
    log: list[str] = []
    if (run := inventory.find_run(store, name)) is not None:
        facts, log = _facts(run), inventory.latest_log(store, name)[-_LOG_LINES:]
    else:
        found = [each for each in catalog.list_cached_datasets(store) if each.name.startswith(name)]
        if len(found) != 1:
            problem = f"{len(found)} datasets that begin with" if found else "no run or dataset named"
            raise ValueError(f"The store has {problem} {name!r}. The list command gives the names.")
        facts = _facts(found[0]) | {"kept_for_runs": catalog.keepers(store, found[0].name)}
    if as_json:
        print(_json(facts | ({"log": log} if run else {})))
        return 0
    width = max(map(len, facts))
    for key, value in facts.items():
        print(f"{key:{width}}  {_text(value)}")
    if log:
        print("", "The end of rank 0's log:", *(f"  {line}" for line in log), sep="\n")
    return 0


def delete(
    store: Store, names: Sequence[str], age: datetime.timedelta | None, only: str | None, *, dry_run: bool
) -> int:
    """Returns 1 if one that was named had to stay."""
    runs = [] if only == "datasets" else inventory.list_runs(store)
    datasets = [] if only == "runs" else catalog.list_cached_datasets(store)
    known = {each.run_id for each in runs} | {each.name for each in datasets}
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"The store has no {unknown[0]!r} among its {only or 'runs and datasets'}.")
    now = datetime.datetime.now(datetime.timezone.utc)

    def is_due(name: str, last_used: datetime.datetime | None) -> bool:
        return name in names if age is None else last_used is not None and now - last_used > age

    gone: dict[str, int] = {}
    kept: list[str] = []

    def settle(kind: str, name: str, size: int, reason: str | None) -> None:
        if reason:
            kept.append(name)
            print(f"Kept {kind} {_text(name)}: {reason}")
        else:
            gone[name] = size
            print(f"{verb} {kind} {_text(name)} ({_size(size)})")

    verb = "Would delete" if dry_run else "Deleted"
    for run in (each for each in runs if is_due(each.run_id, each.last_used)):
        others = inventory.other_files(store, run.run_id)
        is_free = run.state != "running" and (dry_run or inventory.delete_run(store, run.run_id))
        settle("run", run.run_id, run.size_bytes, None if is_free else "a fit is using it")
        if is_free and others:
            more = f" and {len(others) - 1:,} more" if others[1:] else ""
            print(f"  Kept what no fit is known to have written: {_text(others[0])}{more}")
    for dataset in (each for each in datasets if is_due(each.name, each.last_used)):
        keepers = [] if names else [each for each in catalog.keepers(store, dataset.name) if each not in gone]
        reason = f"the unfinished run {keepers[0]!r} needs it" if keepers else None
        if not reason and (
            dataset.in_use or not (dry_run or catalog.delete_cached_datasets(store, dataset.name))
        ):
            reason = "a fit is using it"
        settle("dataset", dataset.name, dataset.size_bytes, reason)
    print(f"{verb} {_size(sum(gone.values()))} in all." if gone else "Nothing to delete.")
    return int(bool(names and kept))


def _facts(item: CachedDataset | StoredRun) -> dict[str, Any]:
    return dataclasses.asdict(item) | {"path": urls.redact(item.path)}


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, default=datetime.datetime.isoformat)


def _print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    if not rows:
        print(f"No {header[0].lower()}s.")
        return
    cells = [header, *([_text(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _text(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value)) or "-"
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
