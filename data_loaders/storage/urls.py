"""URLs as fsspec reads them: a scheme, then a path that is plain text and never percent-decoded."""

from __future__ import annotations

import os
import re
from urllib.parse import unquote

from fsspec.core import strip_protocol

# The optional part is a chain of fsspec wrappers, as in "simplecache::s3://bucket".
_SCHEME = re.compile(r"(?P<wrappers>(?:\w+::)*)(?P<scheme>[A-Za-z][\w+.-]+)://")
_PASSWORD = re.compile(r"(://[^/:@]*):[^/]*@")
_UNSAFE_IN_NAME = re.compile(r"[%/\\:*?\[\]#\x00-\x1f]|^\.")


def scheme_of(path: str) -> str | None:
    """The URL's scheme, or None for a bare path."""
    if path.startswith("file:/"):
        return "file"
    match = _SCHEME.match(path)
    return match["scheme"] if match else None


def is_local(path: str) -> bool:
    return scheme_of(path) in (None, "file", "local")


def normalize(path: str | os.PathLike[str]) -> str:
    """A URL with no trailing slash. A bare path is local and is made absolute."""
    text = os.fspath(path)
    if is_local(text):
        return "file://" + _local_path(text)
    # s3fs knows Hadoop's current scheme, s3a, but not the one before it.
    text = re.sub(r"^s3n://", "s3a://", text)
    head, _, tail = text.partition("://")
    return f"{head}://{tail.rstrip('/')}"


def dataset_url(url: str | os.PathLike[str]) -> str:
    """A user's location as a `Dataset` names it: S3's scheme is `s3`, and a local path is absolute."""
    text = unescaped(url)
    scheme, separator, rest = text.partition("://")
    if separator:
        return f"s3://{rest}" if scheme.lower() in ("s3a", "s3n") else text
    return os.path.abspath(os.path.expanduser(text.removeprefix("file:")))


def unescaped(url: str | os.PathLike[str]) -> str:
    """Decode the `%` escapes that `Path.as_uri` and Spark's `inputFiles` put into a `file:` URL.

    To fsspec and to Hadoop a `%` is plain text, so a file that has the literal name takes precedence.
    """
    text = re.sub(r"^file://localhost(?=/)", "file://", os.fspath(url))
    path = re.sub(r"^file:(//)?", "", text)
    is_escaped = path != text and not os.path.lexists(path) and os.path.exists(unquote(path))
    return unquote(text) if is_escaped else text


def localize(url: str) -> str:
    """The path that the URL's own file system expects."""
    match = _SCHEME.match(url)
    if match is None or is_local(url):
        return _local_path(url)
    return str(strip_protocol(url[match.start("scheme") :]))


def root_of(url: str) -> str:
    """The scheme and authority: URLs that share them share a file system."""
    match = _SCHEME.match(url)
    if match is None or is_local(url):
        return "file://"
    return match[0] + url[match.end() :].partition("/")[0]


def join(url: str, *names: str) -> str:
    return "/".join([url.removesuffix("/"), *names])


def contains(folder: str, url: str) -> bool:
    """Whether `url` is `folder` or lies below it, however either is spelled."""
    return relative(folder, url) is not None


def relative(folder: str, url: str) -> str | None:
    """The path from `folder` down to `url`, which is empty if they are the same, or None if there is none."""
    inner, outer = _canonical(url).rstrip("/") + "/", _canonical(folder).rstrip("/") + "/"
    return inner.removeprefix(outer).rstrip("/") if inner.startswith(outer) else None


def is_hidden(name: str) -> bool:
    """Whether Spark and our readers pass over a file or folder of this name."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def file_name(text: str) -> str:
    """One visible path segment for any text. Different texts get different names."""
    return _UNSAFE_IN_NAME.sub(lambda match: f"%{ord(match[0]):02X}", text)


def redact(url: str) -> str:
    """The URL without its password, for messages and logs."""
    return _PASSWORD.sub(r"\1:***@", url)


def _local_path(path: str) -> str:
    bare = re.sub(r"^(file|local):(//localhost(?=/)|//|(?=/))", "", path)
    return os.path.abspath(os.path.expanduser(bare))


def _canonical(url: str) -> str:
    if is_local(url):
        return os.path.realpath(_local_path(url))
    # Hosts are left out: one file system can go by several names, and a false match is the safe mistake.
    return localize(normalize(url))
