"""The layers that stand in for ``nn.Embedding`` and ``nn.EmbeddingBag``."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from typing_extensions import Self

from data_loaders import Ragged
from data_loaders.stored_paths import public
from horovod_spark_ext.torch.embeddings import first_values, grouping
from horovod_spark_ext.torch.embeddings.first_values import PartialTable
from horovod_spark_ext.torch.embeddings.vector_files import VectorFile
from horovod_spark_ext.torch.saving.table_files import stored_rows
from horovod_spark_ext.torch.saving.tensor_files import is_sharded

_ID_TYPES = (torch.int64, torch.int32)
_MODES = ("sum", "mean", "max")


class Table(nn.Module):
    """What the two layers share. ``weight`` has the whole shape, whichever rows this process holds.

    Attributes:
        table_name: The layer's name in the network that a fit has trained, for errors.
        fetch: During a fit, gives the rows of this layer for distinct ids in ascending order.
    """

    weight: torch.Tensor
    table_name = ""
    fetch: Callable[[Table, torch.Tensor], torch.Tensor] | None = None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None,
        max_norm: float | None,
        norm_type: float,
        scale_grad_by_freq: bool,
        sparse: bool,
        weight: torch.Tensor | None,
        device: Any,
        dtype: torch.dtype | None,
    ) -> None:
        nn.Module.__init__(self)  # The constructors of torch's layers would allocate the whole table.
        for is_given, setting, cause in (
            (max_norm is not None, "max_norm", "changes rows in forward. Normalise the layer's output"),
            (scale_grad_by_freq, "scale_grad_by_freq", "needs dense gradients"),
            (not sparse, "sparse=False", "would update every row in every step"),
        ):
            if is_given:
                raise ValueError(f"{type(self).__name__} cannot take {setting}, which {cause}. Leave it out.")
        if min(num_embeddings, embedding_dim) < 1:
            raise ValueError(f"A table needs rows and columns, but got {num_embeddings} by {embedding_dim}.")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(
                f"padding_idx must be one of the {num_embeddings:,} rows, but got {padding_idx}."
            )
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = max_norm, norm_type, False, True
        if weight is None:
            self.weight = nn.Parameter(first_values.empty_table(num_embeddings, embedding_dim, device, dtype))
            self.reset_parameters()
        elif weight.shape != (num_embeddings, embedding_dim):
            raise ValueError(
                f"The weight is {list(weight.shape)}, and not {num_embeddings} by {embedding_dim}."
            )
        else:
            self.weight = nn.Parameter(weight)

    @classmethod
    def from_pretrained(cls, embeddings: torch.Tensor, freeze: bool = True, **options: Any) -> Self:
        """Make a table of a matrix, which every worker that builds the layer holds until it is sharded.

        Args:
            embeddings: The first values.
            freeze: Whether they stay as they are.
            **options: The constructor's other arguments.

        Raises:
            ValueError: If ``embeddings`` is not a matrix.
        """
        if embeddings.ndim != 2:
            raise ValueError(f"embeddings must be a matrix, but has the shape {list(embeddings.shape)}.")
        make: Callable[..., Self] = cls
        return make(*embeddings.shape, _weight=embeddings, **options).requires_grad_(not freeze)

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        freeze: bool = True,
        *,
        key: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Make a table of the matrix in a file, of which each worker reads only its own rows.

        Args:
            path: A path or URL that ends in ``.npy`` or ``.safetensors``.
            freeze: Whether the values stay as they are.
            key: The matrix's name, in a safetensors file that has several.
            storage_options: For the URL's fsspec file system.
            **options: The constructor's other arguments. The values are converted to its ``dtype``.

        Raises:
            ValueError: If the file holds no such matrix.
        """
        file = VectorFile(path, key, storage_options)
        weight = first_values.empty_table(
            file.shape[0], file.shape[1], options.pop("device", None), options.pop("dtype", None)
        )
        table = cls.from_pretrained(weight, freeze, **options)
        file.read_into(table.held_rows(), table.held)
        return table

    @property
    def held(self) -> range:
        """The rows that this process holds, or reads from a trained model's files."""
        return held_by(self.weight) if stored_rows(self.weight) is None else range(self.num_embeddings)

    def held_rows(self) -> torch.Tensor:
        """Return the values of the ``held`` rows, in the table's own memory."""
        return rows_in(self.weight)

    def reset_parameters(self) -> None:
        """Draw standard normal values that follow from torch's seed and the row."""
        first_values.fill_random(rows := self.held_rows(), held := self.held, is_normal=True)
        if self.padding_idx is not None and self.padding_idx in held:
            rows[self.padding_idx - held.start] = 0

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "fetch"}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # Shards stay on their worker's device, and torch would replace a DTensor even to change nothing.
        if is_sharded(self.weight) and fn(self.held_rows()[:0]).dtype == self.weight.dtype:
            return self
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _operands(self, input: Any) -> tuple[Any, torch.Tensor, int | None, bool]:
        """Return the ids, the matrix, the padding row and ``sparse`` with which torch gives the result."""
        ids = input.values if isinstance(input, Ragged) else input
        if not torch.is_tensor(ids) or ids.dtype not in _ID_TYPES:
            # torch refuses these in its own words, unless the fit is tracing which columns hold ids.
            return (
                input,
                torch.zeros(1, self.embedding_dim).to(self.weight.device, self.weight.dtype),
                None,
                False,
            )
        if self.fetch is None and (isinstance(self.weight, PartialTable) or is_sharded(self.weight)):
            raise RuntimeError(f"{self._title()} is in no prepared network. Pass its network to ctx.prepare.")
        stored = stored_rows(self.weight)
        if self.fetch is None and stored is None:
            is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
            if not (is_traced or torch.compiler.is_compiling() or ids.is_meta) and ids.numel():
                self._check_range(*ids.aminmax())
            return input, self.weight, self.padding_idx, True
        distinct, places = grouping.distinct_ids(ids)
        padding = None
        if len(distinct):
            self._check_range(distinct[0], distinct[-1])
        if self.padding_idx is not None and len(found := (distinct == self.padding_idx).nonzero()):
            padding = int(found)
        places = places.to(ids.dtype)
        if stored is not None:
            rows = stored.take(distinct).to(self.weight.device, self.weight.dtype)
        else:
            assert self.fetch is not None
            rows = self.fetch(self, distinct.long())
        return input.with_values(places) if isinstance(input, Ragged) else places, rows, padding, False

    def _check_range(self, least: torch.Tensor, most: torch.Tensor) -> None:
        for each in (int(least), int(most)):
            if not 0 <= each < self.num_embeddings:
                raise IndexError(
                    f"{self._title()} got the id {each}, and has rows for 0 to {self.num_embeddings - 1}. "
                    "Give it more rows, or map the ids into that range."
                )

    def _title(self) -> str:
        kind = f"{type(self).__name__}({self.num_embeddings}, {self.embedding_dim})"
        return f"The table {self.table_name!r}, a {kind}," if self.table_name else f"The table {kind}"


@public("horovod_spark_ext.torch")
class ShardedEmbedding(Table, nn.Embedding):  # type: ignore[misc]
    """An ``nn.Embedding`` with sparse gradients, of which each worker of a fit holds 1/N of the rows.

    Build it in ``model_fn`` or ``train_fn``, so that no process allocates all of it. The arguments are
    torch's. An id out of range raises an ``IndexError`` that names the table.

    First values follow from ``random_seed`` and the row, on any number of workers. Before ``ctx.prepare`` you
    may assign rows, or use an initialiser that does not look at all rows, as ``orthogonal_`` and recent
    torch's ``trunc_normal_`` do. In a fit ``weight`` is a ``DTensor``, and computing with it is refused. Two
    of these layers may share one weight. Outside a fit the layer is torch's with ``sparse=True``, which
    ``torch.export`` and ``torch.jit.trace`` take and ``torch.jit.script`` does not.

    SGD and Adagrad update the rows as on sparse gradients. Adam and AdamW act as ``SparseAdam``, so a row's
    moments change only in a step that uses it. Other optimizers are refused, and so are ``weight_decay``,
    ``momentum`` and ``amsgrad``. In a ``train_fn``, clip with this package's ``clip_grad_norm_``.

    Every rank must call the network, since each answers the others' lookups. Inside that call, or a Lightning
    step, ranks may call different tables, so put your own collectives after a call that all make. Elsewhere,
    with ``sharding`` or before a bare ``loss.backward()`` in Lightning, all must make the same calls.
    ``sharding`` with float16 is refused beside a table: use bfloat16. Each checkpoint holds the whole table,
    unless it is frozen.

    Raises:
        ValueError: With ``max_norm``, ``scale_grad_by_freq`` or ``sparse=False``.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        _weight: torch.Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = (max_norm, norm_type, scale_grad_by_freq, sparse, _weight, device, dtype)
        super().__init__(num_embeddings, embedding_dim, padding_idx, *options)
        self.requires_grad_(not _freeze)

    def forward(self, input: Any) -> Any:
        """Return a row for each id of a tensor of any shape, or of a ``Ragged``."""
        ids, matrix, padding, is_sparse = self._operands(input)
        return functional.embedding(ids, matrix, padding, sparse=is_sparse)


@public("horovod_spark_ext.torch")
class ShardedEmbeddingBag(Table, nn.EmbeddingBag):  # type: ignore[misc]
    """An ``nn.EmbeddingBag`` whose rows are shared as those of a ``ShardedEmbedding`` are.

    It also takes a ``Ragged`` column, or a padded one with ``mask=``. Rows travel one by one and are pooled
    afterwards, so long bags whose ids never repeat are the slowest case.

    Raises:
        ValueError: With ``max_norm``, ``scale_grad_by_freq`` or ``sparse=False``.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = True,
        _weight: torch.Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {list(_MODES)}, but got {mode!r}.")
        options = (max_norm, norm_type, scale_grad_by_freq, sparse, _weight, device, dtype)
        super().__init__(num_embeddings, embedding_dim, padding_idx, *options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self,
        input: Any,
        offsets: torch.Tensor | None = None,
        per_sample_weights: Any = None,
        *,
        mask: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Pool the rows of each bag.

        Args:
            input: A matrix with a bag in each row, a ``Ragged``, or all the ids in a line with ``offsets``.
            offsets: Where each bag starts.
            per_sample_weights: A factor for each id, with ``mode="sum"``.
            mask: For a padded matrix, true at each id that counts. The others are not looked up.

        Returns:
            A matrix with one row for each bag.

        Raises:
            ValueError: If ``mask`` comes with ``offsets``, or has another shape than the ids.
        """
        has_last = self.include_last_offset
        if mask is not None:
            if (
                not torch.is_tensor(input)
                or input.ndim != 2
                or mask.shape != input.shape
                or offsets is not None
            ):
                raise ValueError("A mask needs a matrix of ids in its own shape, and no offsets.")
            mask = mask.bool()
            input, offsets, has_last = input[mask], functional.pad(mask.sum(1).cumsum(0), (1, 0)), True
            per_sample_weights = None if per_sample_weights is None else per_sample_weights[mask]
        ids, matrix, padding, is_sparse = self._operands(input)
        is_plain = self.mode != "max" and per_sample_weights is None and not torch.compiler.is_compiling()
        has_own_backward = (
            is_plain and not is_sparse and matrix.is_cpu and matrix.requires_grad and len(matrix)
        )
        pooled = functional.embedding_bag(
            ids,
            matrix.detach() if has_own_backward else matrix,
            offsets,
            mode=self.mode,
            sparse=is_sparse and self.mode != "max",  # torch has only a dense gradient for a maximum.
            per_sample_weights=per_sample_weights,
            include_last_offset=has_last,
            padding_idx=padding,
        )
        if has_own_backward:
            parts = (ids.values, ids.offsets) if isinstance(ids, Ragged) else (ids, offsets)
            pooled = grouping.Pooled.apply(matrix, pooled, *parts, self.mode == "mean", padding)  # type: ignore[no-untyped-call]
        return pooled


def tables_in(module: nn.Module) -> dict[str, Table]:
    """Find a network's tables, by name."""
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, Table)}


def table_weights(module: nn.Module) -> list[Any]:
    """List the weights of a network's tables, each once."""
    return list(dict.fromkeys(table.weight for table in tables_in(module).values()))


def held_by(weight: Any) -> range:
    """Return the rows of a table's weight that this process holds."""
    if is_sharded(weight):
        return first_values.rows_of(
            len(weight), weight.device_mesh.get_local_rank(), weight.device_mesh.size()
        )
    return weight.held if isinstance(weight, PartialTable) else range(len(weight))


def rows_in(weight: Any) -> torch.Tensor:
    """Return the values that this process holds of a table's weight, or of its optimizer's state."""
    if is_sharded(weight):
        with torch.no_grad():
            weight = weight.to_local()
    rows: torch.Tensor = weight.rows if isinstance(weight, PartialTable) else weight
    return rows.detach()
