import pytest
import torch

from tests.manual import run_page, runs


@pytest.mark.release
@runs("embeddings")
def test_embeddings(spark):
    run_page("embeddings", names := {"spark": spark})
    network = names["model"].getModel()
    assert network.users.weight[:50].std() > 5 * network.users.weight[50:].std(), "only used rows have moved"
    assert not network.seen.weight[0].any()
    assert names["model"].transform(names["ratings"]).count() == 256
    assert isinstance(names["optimizer"](network), torch.optim.AdamW)
