"""Lists of documents, and networks in each framework that give each document a linear score."""

import numpy as np
import pyarrow as pa
import pytorch_lightning as pl
import torch
from torch import nn

from tests.launch.jobs import InDriver

WEIGHT, BIAS, LR = np.array([0.5, -1.0]), 0.25, 0.1

_rng = np.random.default_rng(0)
# One row is empty, and another ends in a real document of zeros.
DOCS = [_rng.normal(size=(length, 2)).round(2) for length in (3, 1, 5, 0, 2, 4, 1, 6, 2, 3, 1, 4)]
DOCS[2][-1] = 0
GRADES = [_rng.uniform(size=len(each)).round(2) for each in DOCS]
TABLE = pa.table({"docs": [each.tolist() for each in DOCS], "grade": [each.tolist() for each in GRADES]})
LONGEST = {"docs": "longest", "grade": "longest"}


def estimator(kind, **params):
    from horovod_spark_ext.keras import KerasEstimator
    from horovod_spark_ext.lightning import LightningEstimator
    from horovod_spark_ext.torch import TorchEstimator

    defaults = {"feature_cols": ["docs"], "label_cols": ["grade"], "pad_to": LONGEST, "verbose": 0}
    defaults |= {"batch_size": len(DOCS), "random_seed": 0} | (
        {} if "num_proc" in params else {"backend": InDriver()}
    )
    if kind == "keras":
        import keras

        return KerasEstimator(**defaults | {"optimizer": keras.optimizers.SGD(LR)} | params)
    if "model" in params and not isinstance(params["model"], pl.LightningModule):
        defaults["optimizer"] = torch.optim.SGD(params["model"].parameters(), LR)
    if kind == "lightning":
        return LightningEstimator(**defaults | {"logger": False} | params)
    return TorchEstimator(**defaults | params)


def linear():
    layer = nn.Linear(2, 1)
    layer.load_state_dict({"weight": torch.tensor(WEIGHT[None]), "bias": torch.tensor([BIAS])})
    return layer


class Scores(nn.Module):
    """Padding scores the bias, so a loss that counted it would be wrong."""

    def __init__(self):
        super().__init__()
        self.linear = linear()

    def forward(self, docs):
        return self.linear(docs).squeeze(-1)


class MeanScore(Scores):
    def forward(self, documents, scale=1.0, docs_mask=None):
        scores = super().forward(documents) * docs_mask
        return scale * scores.sum(1) / docs_mask.sum(1).clamp(min=1)


class Ranker(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = linear()

    def forward(self, docs, docs_mask):
        return self.linear(docs).squeeze(-1).masked_fill(~docs_mask, -torch.inf)

    def training_step(self, batch):
        mask = batch["grade_mask"]
        return nn.functional.mse_loss(self(batch["docs"], batch["docs_mask"])[mask], batch["grade"][mask])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR)


def keras_scores(length=None, *, squeezes=True, pools=False):
    import keras

    docs = keras.Input((length, 2), name="docs")
    mask = keras.Input((length,), dtype="bool", name="docs_mask")
    dense = keras.layers.Dense(1)
    scores = dense(docs)
    dense.set_weights([WEIGHT[:, None], np.array([BIAS])])
    if pools:
        kept = keras.ops.cast(mask, "float32")
        count = keras.ops.maximum(keras.ops.sum(kept, 1), 1)
        return keras.Model([mask, docs], keras.ops.sum(scores[..., 0] * kept, 1) / count)
    return keras.Model(docs, scores[..., 0] if squeezes else scores)


def scores(kind):
    return keras_scores() if kind == "keras" else Scores()


def weights_of(model):
    network = model.getModel()
    found = (
        network.get_weights()
        if hasattr(network, "get_weights")
        else [p.detach() for p in network.parameters()]
    )
    return np.concatenate([np.ravel(np.asarray(each)) for each in found])


def score(docs, weights):
    return docs @ weights[:2] + weights[2]
