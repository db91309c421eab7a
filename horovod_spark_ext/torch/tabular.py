"""A ready network for a table: embeddings of its categories and ids, and an MLP.

Saved models name the classes here and their attributes, so those must keep their names.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from data_loaders.arguments import whole_number
from data_loaders.stored_paths import public
from horovod_spark_ext.training.columns import Columns, ColumnSpec

_WIDEST_EMBEDDING = 32
_HASHED_WIDTH = 16


@public("horovod_spark_ext.torch")
def tabular_network(
    columns: Columns,
    *,
    hidden: Sequence[int] = (128, 64),
    embedding_dim: int | None = None,
    dropout: float = 0.0,
) -> nn.Module:
    """Build an MLP on a table's features. Pass it as ``model_fn``, or a ``functools.partial`` of it.

    Each of ``categorical_cols`` and ``hash_cols`` gets an embedding, which is averaged over an array. All
    other features go in as they are.

    An unseen category scores as an average one, even if training met no null. A hashed column's gradient is
    dense, so each step costs as much as its table is large.

    Args:
        columns: The fit's columns, as ``model_fn`` gets them.
        hidden: The width of each hidden layer.
        embedding_dim: The width of every embedding. By default it grows with a vocabulary, up to 32, and is
            16 for a hashed column.
        dropout: The share of each hidden layer that is dropped in training.

    Returns:
        A module with one output for each label: a logit for each class, or else the label's values. Under
        ``task="regression"`` it learns the standardised label, and gives it in its own units.

    Raises:
        ValueError: If there is no label, a feature is text or varies in length, or a width is not positive.
    """
    if not columns.labels:
        raise ValueError("tabular_network needs label_cols, since it makes an output for each label.")
    widths = [whole_number("Each entry of hidden", width, 1) for width in hidden]
    if embedding_dim is not None:
        whole_number("embedding_dim", embedding_dim, 1)
    return TabularNetwork(columns, widths, embedding_dim, dropout)


class TabularNetwork(nn.Module):
    def __init__(
        self, columns: Columns, hidden: Sequence[int], embedding_dim: int | None, dropout: float
    ) -> None:
        super().__init__()
        encoders = [_encoder(each, embedding_dim) for each in columns.features.values()]
        self.encoders = nn.ModuleList(encoders)
        self.layers, width = nn.Sequential(), sum(each.width for each in encoders)
        for size in hidden:
            self.layers.extend([nn.Linear(width, size), nn.ReLU(), nn.Dropout(dropout)])
            width = size
        self.heads = nn.ModuleList(Head(width, each) for each in columns.labels.values())

    def forward(self, *features: Any) -> Any:
        encoded = [encode(values) for encode, values in zip(self.encoders, features, strict=True)]
        hidden = self.layers(torch.cat(encoded, dim=1))
        outputs = tuple(head(hidden) for head in self.heads)
        return outputs[0] if len(outputs) == 1 else outputs


def _encoder(column: ColumnSpec, width: int | None) -> Categories | Hashed | Numbers:
    if column.vocabulary_sizes is not None:
        return Categories(column.vocabulary_sizes, width)
    if column.hash_size is not None:
        return Hashed(column.hash_size, width or _HASHED_WIDTH)
    if column.dtype is None:
        raise ValueError(
            f"tabular_network cannot take the feature {column.name!r}, which is not numbers. Move it to "
            "categorical_cols, or name it in hash_cols too."
        )
    return Numbers(column.size)


class Numbers(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values.reshape(values.shape[0], self.width)  # len() would fix the rows of an export.


class Categories(nn.Module):
    def __init__(self, sizes: Sequence[int], width: int | None) -> None:
        super().__init__()
        tables = [Vocabulary(size, width or min(_WIDEST_EMBEDDING, round(2 * size**0.5))) for size in sizes]
        self.tables, self.width = nn.ModuleList(tables), sum(each.embedding_dim for each in tables)

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        return torch.cat([table(codes[:, at]) for at, table in enumerate(self.tables)], dim=1)


class Vocabulary(nn.Embedding):
    """Row 0 is an offset from the other rows' mean. If training never meets it, it is an average category."""

    def reset_parameters(self) -> None:
        with torch.no_grad():
            self.weight.normal_(std=0.1)[0].zero_()

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        mean = self.weight[1:].detach().sum(0) / max(self.num_embeddings - 1, 1)
        return super().forward(codes) + (codes == 0)[:, None] * mean


class Hashed(nn.Embedding):
    """Rows start near zero, so that an id which training never met is much like a null, which is zero."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__(size, width)
        self.width = width

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.01)

    def forward(self, ids: Any) -> torch.Tensor:
        is_tensor = torch.is_tensor(ids)
        values, offsets = (ids.reshape(len(ids), -1), None) if is_tensor else (ids.values, ids.offsets)
        return functional.embedding_bag(values, self.weight, offsets, mode="mean", padding_idx=0)


class Head(nn.Linear):
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, width: int, label: ColumnSpec) -> None:
        super().__init__(width, label.size if label.classes is None else len(label.classes))
        # These are buffers, so that a continued run keeps those of its checkpoint.
        self.register_buffer("mean", torch.tensor(label.mean or 0.0))
        self.register_buffer("std", torch.tensor(label.std or 1.0))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        # Mixed precision would round a label's large mean.
        scores: torch.Tensor = super().forward(hidden).to(self.mean.dtype)
        if not self.training:
            return scores * self.std + self.mean
        # The gradient skips the scaling. A squared error's would go with the label's variance, and Adam
        # stalls when its square overflows, from a deviation of some billions, or sinks below its epsilon.
        fixed = scores.detach()
        return fixed * self.std + self.mean + (scores - fixed)
