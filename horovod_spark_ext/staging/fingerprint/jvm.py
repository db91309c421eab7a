"""Reading Spark's plans and other JVM objects through Py4J."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


class UnsettledError(Exception):
    """The plan alone does not decide the rows. The message says why."""


class UncheckedError(UnsettledError):
    """The rows depend on something that may have changed since the same frame last ran."""


def load(jvm: Any, name: str) -> Any:
    """The class of this full name, in one round trip. `jvm.a.b.C` makes one for each dot."""
    return getattr(jvm, name)


def with_subqueries(plan: Any) -> list[Any]:
    return [plan, *scala_items(plan.subqueriesAll())]


def leaves_of(plan: Any) -> Iterator[Any]:
    for part in with_subqueries(plan):
        yield from scala_items(part.collectLeaves())


def scala_items(sequence: Any) -> list[Any]:
    return [sequence.apply(index) for index in range(sequence.size())]


def array_texts(jvm: Any, array: Any) -> list[str]:
    """Each item as it prints, in one round trip rather than several an item."""
    text = load(jvm, "scala.Predef").genericWrapArray(array).mkString("\0")
    return str(text).split("\0") if text else []


def class_name(jvm_object: Any) -> str:
    return str(jvm_object.getClass().getSimpleName())


def serialized_digest(jvm: Any, jvm_object: Any) -> str:
    """SHA-256 of the object's serialised form, which never leaves the JVM."""
    buffer = load(jvm, "org.apache.commons.io.output.ByteArrayOutputStream")()
    stream = load(jvm, "java.io.ObjectOutputStream")(buffer)
    stream.writeObject(jvm_object)
    stream.close()
    return str(load(jvm, "org.apache.commons.codec.digest.DigestUtils").sha256Hex(buffer.toInputStream()))
