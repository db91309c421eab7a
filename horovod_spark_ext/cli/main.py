"""The command's arguments, and its subcommands that list, show and delete a store's datasets and runs."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import json
import re
import sys
from collections.abc import Sequence
from typing import Any

from data_loaders.storage import urls
from horovod_spark_ext import __version__
from horovod_spark_ext.cli import check
from horovod_spark_ext.cli.probes import FRAMEWORKS
from horovod_spark_ext.launch.backend import SparkBackend
from horovod_spark_ext.runs import inventory, model_files
from horovod_spark_ext.runs.inventory import StoredRun
from horovod_spark_ext.staging.cache import catalog
from horovod_spark_ext.staging.cache.catalog import CachedDataset
from horovod_spark_ext.stores.redaction import without_secrets
from horovod_spark_ext.stores.store import Store

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_LOG_LINES = 10


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit code: 0, or 1 if something could not be done.

    ``arguments`` is by default the program's own. Wrong usage raises SystemExit with code 2.
    """
    parser = _parser()
    # argparse leaves names that follow an option unparsed, so they are added from the remainder.
    given, rest = parser.parse_known_args(arguments)
    dashes = rest.index("--") if "--" in rest else len(rest)
    if given.command == "delete" and not any(each.startswith("-") for each in rest[:dashes]):
        given.names += rest[:dashes] + rest[dashes + 1 :]
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if given.command == "check":
        return int(not _check(parser, given))
    if given.command == "delete" and bool(given.names) == (given.older_than is not None):
        parser.error("delete takes either names or --older-than")
    try:
        options = dict(given.option) or None
        store = Store.create(given.store, runs_path=given.runs_path, storage_options=options)
        with without_secrets(store):
            if not (store.exists(store.prefix_path) or store.exists(store.get_runs_path())):
                raise ValueError(f"There is no store at {urls.redact(store.prefix_path)}.")
            if given.command == "list":
                return _list(store, as_json=given.json)
            if given.command == "show":
                return _show(store, given.name, as_json=given.json)
            return _delete(store, given.names, given.older_than, given.only, dry_run=given.dry_run)
    except Exception as error:  # Each file system has errors of its own.
        print(f"{parser.prog}: {str(error) or type(error).__name__}", file=sys.stderr)
        return 1


def _check(parser: argparse.ArgumentParser, given: argparse.Namespace) -> bool:
    if given == parser.parse_args(["check"]):
        return check.check_installation()
    if given.store is None and (given.runs_path or given.option):
        parser.error("--runs-path and --option need --store")
    try:
        options = {"runs_path": given.runs_path, "storage_options": dict(given.option) or None}
        store = None if given.store is None else Store.create(given.store, **options)
        backend = SparkBackend(
            given.num_proc, start_timeout=given.timeout, nics=given.nics, port_range=given.port_range
        )
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    # It imports pyspark, which the other commands do without.
    from horovod_spark_ext.cli.cluster import check_master

    conf = dict(given.conf)
    return check_master(given.master, conf, store, backend, given.framework, use_gpu=not given.no_gpu)


def _parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(add_help=False)
    options.add_argument("--runs-path", metavar="PATH", help="the store's runs_path, if it has one")
    options.add_argument(
        "--option",
        metavar="KEY=VALUE",
        type=_option,
        action="append",
        default=[],
        help="one of storage_options; keep secrets in the environment, since others can see this",
    )
    store = argparse.ArgumentParser(add_help=False, parents=[options])
    store.add_argument("store", help="the path or URL that Store.create was given")
    readable = argparse.ArgumentParser(add_help=False, parents=[store])
    readable.add_argument("--json", action="store_true", help="print JSON")

    parser = argparse.ArgumentParser(
        prog="horovod-spark-ext", description="Looks after a store, and checks an installation or a cluster."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", parents=[readable], help="list a store's datasets and runs")
    show = commands.add_parser("show", parents=[readable], help="show one dataset or run")
    show.add_argument("name", help="a run id, or a dataset's name or its start")
    delete = commands.add_parser(
        "delete", parents=[store], help="delete datasets and runs that are not in use"
    )
    delete.add_argument("names", nargs="*", metavar="name", help="run ids and datasets' whole names")
    delete.add_argument("--older-than", metavar="AGE", type=_age, help="not used for this long: 12h, 30d, 8w")
    delete.add_argument("--only", choices=["datasets", "runs"], help="leave the other kind alone")
    delete.add_argument("--dry-run", action="store_true", help="say what would go, and delete nothing")
    add = commands.add_parser(
        "check", parents=[options], help="try this installation or, given any option, a cluster"
    ).add_argument
    add("--master", "--remote", metavar="URL", help="Spark's master, or a Spark Connect URL")
    add("--store", metavar="PATH", help="the store that fits will use")
    add("--conf", metavar="KEY=VALUE", type=_setting, action="append", default=[], help="a Spark setting")
    add("--framework", choices=list(FRAMEWORKS), action="append", help="by default, all that are installed")
    add("--num-proc", metavar="N", type=int, help="by default a worker for each executor, and at least two")
    add("--nics", metavar="NAMES", help="network interfaces for the workers, with commas between them")
    add("--port-range", metavar=("FIRST", "LAST"), type=int, nargs=2, help="the backend's port_range")
    add("--no-gpu", action="store_true", help="train on the CPU, as with use_gpu=False")
    add("--timeout", metavar="SECONDS", type=float, help="the limit on each wait; by default 180")
    return parser


def _age(text: str) -> datetime.timedelta:
    if (match := re.fullmatch(r"(\d{1,5}(?:\.\d+)?)([smhdw])", text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number with s, m, h, d or w, such as 30d")
    return datetime.timedelta(**{_UNITS[match[2]]: float(match[1])})


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError("write it as KEY=VALUE")
    return key, value


def _option(text: str) -> tuple[str, Any]:
    key, value = _setting(text)
    try:
        return key, json.loads(value) if value in ("true", "false") or value.startswith("{") else value
    except ValueError:
        raise argparse.ArgumentTypeError(f"the value of {key} is not JSON") from None


def _list(store: Store, *, as_json: bool) -> int:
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


def _show(store: Store, name: str, *, as_json: bool) -> int:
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


def _delete(
    store: Store, names: Sequence[str], age: datetime.timedelta | None, only: str | None, *, dry_run: bool
) -> int:
    """Delete by name or by age. The exit code is 1 if a named run or dataset had to stay."""
    runs = [] if only == "datasets" else inventory.list_runs(store)
    datasets = [] if only == "runs" else catalog.list_cached_datasets(store)
    known = {each.run_id for each in runs} | {each.name for each in datasets}
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"The store has no {unknown[0]!r} among its {only or 'runs and datasets'}.")
    now = datetime.datetime.now(datetime.timezone.utc)

    def is_due(name: str, last_used: datetime.datetime | None) -> bool:
        return name in names if age is None else last_used is not None and now - last_used > age

    gone: dict[str, int] = {}
    verb = "Would delete" if dry_run else "Deleted"

    def settle(kind: str, name: str, size: int, reason: str | None) -> None:
        if reason:
            print(f"Kept {kind} {_text(name)}: {reason}")
        else:
            gone[name] = size
            print(f"{verb} {kind} {_text(name)} ({_size(size)})")

    for run in (each for each in runs if is_due(each.run_id, each.last_used)):
        _, others = inventory.files_of(store, run.run_id)
        user = "a live model" if model_files.is_in_use(store, run.run_id) else None
        user = user or ("a fit" if run.state == "running" else None)
        is_free = user is None and (dry_run or inventory.delete_run(store, run.run_id))
        settle("run", run.run_id, run.size_bytes, None if is_free else f"{user or 'a fit'} is using it")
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
    return int(any(name not in gone for name in names))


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
