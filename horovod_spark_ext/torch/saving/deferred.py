"""The values of a model's parameters that stay in files until the user asks for them."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import nn

from horovod_spark_ext.runs.blobs import Blob, LocalFolder, MemoryBlob, missing_error
from horovod_spark_ext.runs.model_files import Lease, remove_unused
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runtime import edited_code, pickling
from horovod_spark_ext.torch.inputs import float_type
from horovod_spark_ext.torch.saving.bundle import OPTIMIZER, Bundle
from horovod_spark_ext.torch.saving.tables import load_whole
from horovod_spark_ext.torch.saving.tensor_files import SMALL_BYTES
from horovod_spark_ext.torch.saving.weights import StoredWeights


class Deferred:
    """A value that is loaded once. A model's copies share this object, and so the value."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load: Callable[[], Any] | None = load
        self._value: Any = None
        self._loading = threading.RLock()

    def get(self) -> Any:
        with self._loading:
            if self._load is not None:
                self._value, self._load = self._load(), None
            return self._value

    def __reduce__(self) -> Any:
        return _itself, (self.get(),)

    def __repr__(self) -> str:
        return repr(self._value) if self._load is None else "<not loaded>"


class DeferredNetwork(Deferred):
    """A trained network. Once it is loaded the user may change it, so its files no longer stand for it.

    Args:
        bundle: Its files.
        lease: What keeps them in the store, if they lie there.
    """

    def __init__(self, bundle: StoredWeights, lease: Lease | None = None) -> None:
        super().__init__(lambda: opened(bundle)["model"])
        self.bundle: StoredWeights | None = bundle
        self.floats, self._lease = bundle.floats, lease

    @classmethod
    def of(cls, files: Mapping[str, Blob]) -> DeferredNetwork:
        """Refer to a saved network. It raises now, and not in a Spark task, if that cannot be rebuilt."""
        outline = Bundle(files).open("hollow")["model"]
        with pickling.noting_modules() as modules:
            pickling.dumps(list(map(type, outline.modules())))
        return cls(StoredWeights(files, floats=float_type(outline), modules=modules))

    def get(self) -> Any:
        with self._loading:
            module = super().get()
            self.bundle = self._lease = None
            vars(self).pop("outline", None)
            return module

    @cached_property
    def outline(self) -> nn.Module:
        """The network for inspection only, with zeros that take no memory in place of its large tensors."""
        module: nn.Module = self.get() if (bundle := self.bundle) is None else bundle.open("hollow")["model"]
        return module

    def check_usable(self) -> None:
        """Raise if other processes would not find the files, or would run other code than was trained."""
        if (lease := self._lease) is not None and not lease.folder.exists():
            raise missing_error(lease.folder.url)
        if (bundle := self.bundle) is not None and (edited := edited_code.differing(bundle.modules)):
            raise RuntimeError(
                f"The module {edited[0]!r} has been edited since the network was trained or loaded, so "
                "executors would run other code. Undo the edit, or call getModel() first, which loads the "
                "network with the code that this program has imported."
            )

    def keep_for_frames(self) -> None:
        """Keep the files for a lazy frame, which may outlive the model."""
        self.check_usable()
        if (lease := self._lease) is not None:
            lease.keep_until_exit()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if (bundle := self.bundle) is None:
            return copy.deepcopy(self.get(), memo)
        return DeferredNetwork(bundle, self._lease)

    def __reduce__(self) -> Any:
        # A pickle may outlive the store and the lease, and must not hold the store's credentials.
        if (bundle := self.bundle) is None:
            return super().__reduce__()
        files = {name: MemoryBlob(each.sha256, each.size, each.read()) for name, each in bundle.files.items()}
        return DeferredNetwork, (replace(bundle, files=files),)


def received(bundle: Bundle, run: Run, *, stays_in_store: bool) -> dict[str, Any]:
    """Turn what a fit's workers wrote into the model's ``model``, ``optimizer`` and any trained ``loss``.

    Unless the network ``stays_in_store``, the model has no need of the store afterwards.
    """
    if not isinstance(bundle, StoredWeights) or (folder := bundle.folder) is None:
        return opened(bundle)
    if stays_in_store:
        values = {} if bundle.loss is None else bundle.loss.open()
        values["model"] = DeferredNetwork(replace(bundle, folder=None, loss=None), Lease(folder))
    else:
        local = LocalFolder()
        later = {name: local.copy(blob) for name, blob in bundle.files.items() if name.startswith(OPTIMIZER)}
        values = opened(Bundle({**bundle.files, **later}))
        folder.delete()
    remove_unused(folder.store, run.run_id)
    return values


def opened(bundle: Bundle) -> dict[str, Any]:
    """Load a bundle's parts. A large optimizer is left in its files, which must be on this host."""
    parts, load = bundle.open_in_turn()
    load_whole(parts.get("model"))
    if sum(blob.size for name, blob in bundle.files.items() if name.startswith(OPTIMIZER)) <= SMALL_BYTES:
        return parts | load()
    return parts | {"optimizer": Deferred(lambda: load()["optimizer"])}


def _itself(value: Any) -> Any:
    return value
