import pytest
import torch
from torch import nn

from horovod_spark_ext.torch import ShardedEmbedding, ShardedEmbeddingBag, TorchEstimator


@pytest.mark.release
def test_a_fit_on_a_frame_moves_only_the_rows_that_it_uses(spark):
    class Recommender(nn.Module):
        def __init__(self):
            super().__init__()
            self.users = ShardedEmbedding(10_000, 16)
            self.seen = ShardedEmbeddingBag(50_000, 16, mode="mean", padding_idx=0)
            self.head = nn.Linear(32, 1)
            nn.init.normal_(self.users.weight, std=0.01)

        def forward(self, user, history):
            return self.head(torch.cat([self.users(user), self.seen(history)], 1))

    ratings = spark.range(256).selectExpr(
        "id % 50 as user", "array(id, id * 7, 0) as history", "float(id % 5) as rating"
    )
    model = TorchEstimator(
        model_fn=Recommender,
        optimizer_fn=lambda network: torch.optim.Adagrad(network.parameters(), 0.1),
        loss=nn.MSELoss(),
        feature_cols=["user", "history"],
        label_cols=["rating"],
    ).fit(ratings)
    network = model.getModel()
    assert network.users.weight[:50].std() > 5 * network.users.weight[50:].std()
    assert not network.seen.weight[0].any()
    assert model.transform(ratings).count() == 256
