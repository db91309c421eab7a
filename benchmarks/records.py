"""A file of measurements, one trial a line, each with the commit and the hardware that gave it."""

import json
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import psutil

from benchmarks.trial import ROOT

OUTPUT = ROOT / "build" / "benchmarks"


def surroundings() -> dict[str, str]:
    """What two records must share to be compared."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    commit = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor, memory = model[1] if model else platform.machine(), psutil.virtual_memory().total / 2**30
    return {
        "commit": commit or "unknown",
        "hardware": f"{psutil.cpu_count()} cores of {processor}, {memory:.0f} GiB",
    }


def append(path: Path, record: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps(record), file=file)


def read(path: Path, like: dict[str, str] | None = None) -> list[dict[str, Any]]:
    """The records with the commit and hardware of `like`, or else with those of the last one."""
    records = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    wanted = like or (records[-1] if records else {})
    return [each for each in records if all(each[key] == wanted[key] for key in ("commit", "hardware"))]
