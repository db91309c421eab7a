"""Keeps secrets out of text that people read, and out of messages that lie in the store."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from horovod_spark_ext.stores.store import Store

_SECRET_OPTION = re.compile("key|secret|token|pass|credential|connection_string", re.IGNORECASE)
# A word must end here, so that TOKENIZERS_PARALLELISM and its like do not match.
_SECRET_VARIABLE = re.compile(
    r"(KEY|SECRET|TOKEN|PASS|PASSWD|PASSWORD|CREDENTIALS?|CONNECTION_STRING)(_|$)", re.IGNORECASE
)
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*):([^/\s]+)@")
_NONCE_BYTES = 16


class Redactor:
    """Hides the text values of a store's options, a password in its URL, and secret environment variables."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        found = [password for _, password in _URL_PASSWORD.findall(url)]
        texts = list(_texts({"password": [*found, *map(unquote, found)], "": storage_options}, ""))
        # Hiding every "1" or "true" would garble the output and protect nothing.
        self._named = {text for name, text in texts if len(text) >= 4 and _SECRET_OPTION.search(name)}
        self._values = _longest_first(self._named | {text for _, text in texts if len(text) >= 7})

    def __call__(self, text: str) -> str:
        """Return the text with `***` for each secret, and for the password of any other URL."""
        return _hidden(text, (*self._values, *_of_environment()))

    @contextlib.contextmanager
    def cleaning_errors(self) -> Iterator[None]:
        """Take secrets out of an error that leaves the block. The error keeps its type where possible."""
        try:
            yield
        except Exception as error:
            # Other options, such as a region or a profile, may well be what the error is about.
            secrets = self._named | _of_environment()
            if not _quotes(error, secrets):
                raise
            _clean(error, secrets)
            if not _quotes(error, secrets):
                raise
            raise OSError(_hidden(f"{type(error).__name__}: {error}", secrets)) from None

    def withhold(self, data: bytes) -> bytes:
        """Replace each of the store's values with a random mark, since a job's pickle holds its store."""
        if not self._values:
            return data
        nonce = os.urandom(_NONCE_BYTES)
        for value, mark in self._marks(nonce):
            data = data.replace(value, mark)
        return nonce + data

    def put_back(self, data: bytes) -> bytes:
        """Undo ``withhold``. Only a copy of this redactor can."""
        if not self._values:
            return data
        nonce, data = data[:_NONCE_BYTES], data[_NONCE_BYTES:]
        for value, mark in reversed(self._marks(nonce)):
            data = data.replace(mark, value)
        return data

    def _marks(self, nonce: bytes) -> list[tuple[bytes, bytes]]:
        values = (value.encode(errors="surrogatepass") for value in self._values)
        return [(value, nonce + number.to_bytes(4, "little")) for number, value in enumerate(values)]


def _texts(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _texts(item, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, name)
    elif isinstance(value, bytes):
        yield from _texts(value.decode(errors="replace"), name)
    elif isinstance(value, str):
        # Output travels line by line, so a private key must be recognised line by line.
        yield from ((name, line) for line in value.splitlines())


@functools.cache
def _of_environment() -> frozenset[str]:
    """Return this process's secret variables. Each process reads its own, so that none is sent anywhere."""
    values = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    lines = (line for value in values for line in value.splitlines() if len(line) >= 8)
    return frozenset(line for line in lines if not os.path.exists(line))  # A key file's path is no secret.


def _longest_first(texts: Iterable[str]) -> list[str]:
    return sorted(texts, key=lambda text: (-len(text), text))


def _hidden(text: str, secrets: Iterable[str]) -> str:
    for secret in _longest_first(secret for secret in secrets if secret in text):
        text = text.replace(secret, "***")
    return _URL_PASSWORD.sub(r"\1:***@", text)


def _chain(error: BaseException) -> list[BaseException]:
    """Return the errors that a traceback shows."""
    errors = [error]
    while True:
        last = errors[-1]
        earlier = last.__cause__ or (None if last.__suppress_context__ else last.__context__)
        if earlier is None or earlier in errors:
            return errors
        errors.append(earlier)


def _quotes(error: BaseException, secrets: Iterable[str]) -> bool:
    text = "".join(line for each in _chain(error) for line in traceback.format_exception_only(each))
    return _hidden(text, secrets) != text


def _clean(error: BaseException, secrets: Iterable[str]) -> None:
    for each in _chain(error):
        each.args = tuple(_hidden(item, secrets) if isinstance(item, str) else item for item in each.args)
        for name in ("strerror", "filename", "filename2") if isinstance(each, OSError) else ():
            if isinstance(text := getattr(each, name), str):
                setattr(each, name, _hidden(text, secrets))


def without_secrets(store: Store | None) -> contextlib.AbstractContextManager[None]:
    """Clean the errors of a block that uses ``store``. File systems quote URLs, and tokens in them."""
    known = ("", None) if store is None else (store.prefix_path, store.storage_options)
    return Redactor(*known).cleaning_errors()
