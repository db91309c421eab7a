"""The folders that this process's dataset handles stand for. Staging writes them and stores read them."""

from __future__ import annotations

_bound: dict[int, tuple[str, dict[str, str]]] = {}


def bind(dataset_idx: int, prefix_path: str, folders: dict[str, str]) -> None:
    _bound[dataset_idx] = (prefix_path, folders)


def unbind(dataset_idx: int) -> None:
    _bound.pop(dataset_idx, None)


def resolve(dataset_idx: int, prefix_path: str, split: str) -> str | None:
    owner, folders = _bound.get(dataset_idx, ("", {}))
    return folders.get(split) if owner == prefix_path else None
