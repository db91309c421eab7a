"""The command's arguments."""

from __future__ import annotations

import argparse
import datetime
import json
import re
import sys
from collections.abc import Sequence
from typing import Any

from data_loaders.storage import urls
from horovod_spark_ext.cli import check, contents
from horovod_spark_ext.stores.redaction import without_secrets
from horovod_spark_ext.stores.store import Store

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if something could not be done. Wrong usage exits with 2."""
    parser = _parser()
    # argparse takes no names after an option that follows the store.
    given, rest = parser.parse_known_args(arguments)
    dashes = rest.index("--") if "--" in rest else len(rest)
    if given.command == "delete" and not any(each.startswith("-") for each in rest[:dashes]):
        given.names += rest[:dashes] + rest[dashes + 1 :]
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if given.command == "check":
        return check.check_installation()
    if given.command == "delete" and bool(given.names) == (given.older_than is not None):
        parser.error("delete takes either names or --older-than")
    try:
        options = dict(given.option) or None
        store = Store.create(given.store, runs_path=given.runs_path, storage_options=options)
        with without_secrets(store):
            if not (store.exists(store.prefix_path) or store.exists(store.get_runs_path())):
                raise ValueError(f"There is no store at {urls.redact(store.prefix_path)}.")
            if given.command == "list":
                return contents.list_all(store, as_json=given.json)
            if given.command == "show":
                return contents.show(store, given.name, as_json=given.json)
            return contents.delete(store, given.names, given.older_than, given.only, dry_run=given.dry_run)
    except Exception as error:  # Each file system has errors of its own.
        print(f"{parser.prog}: {str(error) or type(error).__name__}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    store = argparse.ArgumentParser(add_help=False)
    store.add_argument("store", help="the path or URL that Store.create was given")
    store.add_argument("--runs-path", metavar="PATH", help="the store's runs_path, if it has one")
    store.add_argument(
        "--option",
        metavar="KEY=VALUE",
        type=_option,
        action="append",
        default=[],
        help="one of storage_options; keep secrets in the environment, since others can see this",
    )
    readable = argparse.ArgumentParser(add_help=False, parents=[store])
    readable.add_argument("--json", action="store_true", help="print JSON")

    parser = argparse.ArgumentParser(
        prog="horovod-spark-ext", description="Looks after a store, and checks an installation."
    )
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
    commands.add_parser("check", help="try Java, Spark, the frameworks and a two-worker allreduce")
    return parser


def _age(text: str) -> datetime.timedelta:
    if (match := re.fullmatch(r"(\d{1,5}(?:\.\d+)?)([smhdw])", text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number with s, m, h, d or w, such as 30d")
    return datetime.timedelta(**{_UNITS[match[2]]: float(match[1])})


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError("write it as KEY=VALUE")
    try:
        return key, json.loads(value) if value in ("true", "false") or value.startswith("{") else value
    except ValueError:
        raise argparse.ArgumentTypeError(f"the value of {key} is not JSON") from None
