"""One rank of TorchRec's row-wise sharding, with its fused Adagrad, on batches that are already in memory."""

import sys

import torch
from torch import distributed, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan

from benchmarks.embedding_networks import BATCH_SIZE, LEARNING_RATE, WIDTH, WORKERS, Head, adagrad, make_rows


class Network(nn.Module):
    def __init__(self, workload: str, table_rows: int, notes: str) -> None:
        super().__init__()
        self.head, self.is_pooled = Head(notes), workload != "ids"
        table = {
            "name": "table",
            "num_embeddings": table_rows,
            "embedding_dim": WIDTH,
            "feature_names": ["ids"],
        }
        if self.is_pooled:
            self.tables = EmbeddingBagCollection([EmbeddingBagConfig(**table)], device=torch.device("meta"))
        else:
            self.tables = EmbeddingCollection([EmbeddingConfig(**table)], device=torch.device("meta"))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        lengths = torch.full((len(ids),), ids.shape[1], dtype=torch.int32)
        found = self.tables(KeyedJaggedTensor(["ids"], ids.flatten(), lengths=lengths))["ids"]
        return self.head(found if self.is_pooled else found.values())


def main(workload: str, table_rows: int, notes: str, meeting: str, rank: int) -> None:
    ids, labels = (
        torch.from_numpy(each).split(BATCH_SIZE)[rank::WORKERS] for each in make_rows(workload, table_rows)
    )
    distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=WORKERS)
    network = Network(workload, table_rows, notes)
    _apply_optimizer_in_backward(torch.optim.Adagrad, network.tables.parameters(), {"lr": LEARNING_RATE})
    sharder = EmbeddingBagCollectionSharder() if network.is_pooled else EmbeddingCollectionSharder()
    # TorchRec's planner refuses row-wise sharding on a CPU.
    plan = construct_module_sharding_plan(
        network.tables, {"table": row_wise()}, sharder, WORKERS, WORKERS, device_type="cpu"
    )
    optimizer = adagrad(network.head)
    sharded = DistributedModelParallel(
        network, device=torch.device("cpu"), plan=ShardingPlan({"tables": plan}), sharders=[sharder]
    )
    for batch, label in zip(ids, labels, strict=True):
        nn.functional.mse_loss(sharded(batch), label).backward()
        optimizer.step()
        optimizer.zero_grad()
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    workload, table_rows, notes, meeting, rank = sys.argv[1:]
    main(workload, int(table_rows), notes, meeting, int(rank))
