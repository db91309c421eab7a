"""Keeps the values of storage options out of text that people read."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile("key|secret|token|pass|credential", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:@]*:([^/@]+)@")


class Redactor:
    """Replaces the text values of storage options, and a password in the URL, with ``***``."""

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        values = {*_URL_PASSWORD.findall(url), *_values(storage_options, "")}
        self._secrets = sorted(values, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def _values(value: Any, name: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _values(item, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _values(item, name)
    elif isinstance(value, bytes):
        yield from _values(value.decode(errors="replace"), name)
    elif isinstance(value, str):
        # Hiding every "1" or "true" would garble the output and protect nothing.
        shortest = 4 if _SECRET_NAME.search(name) else 7
        # Output travels line by line, so a private key must be recognised line by line.
        yield from (line for line in value.splitlines() if len(line) >= shortest)
