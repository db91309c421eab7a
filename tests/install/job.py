"""A user's whole job, for an environment that has one framework: python job.py EXTRA"""

import sys

from pyspark.sql import SparkSession

from horovod_spark_ext.common.store import Store


def with_torch(**params):
    import torch

    from horovod_spark_ext.torch import TorchEstimator

    network = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    return TorchEstimator(model=network, optimizer=optimizer, loss=torch.nn.MSELoss(), **params)


def with_lightning(**params):
    import pytorch_lightning as pl
    import torch

    from horovod_spark_ext.lightning import LightningEstimator

    class Line(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def forward(self, x):
            return self.layer(x).squeeze(1)

        def training_step(self, batch, batch_idx):
            return torch.nn.functional.mse_loss(self(batch["x"]), batch["y"])

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.training_step(batch, batch_idx))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return LightningEstimator(model=Line(), **params)


def with_keras(**params):
    import keras

    from horovod_spark_ext.keras import KerasEstimator

    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    return KerasEstimator(model=network, optimizer=keras.optimizers.SGD(0.1), loss="mse", **params)


def with_huggingface(feature_cols, **params):
    """A tiny BERT reads each row's two numbers as words."""
    import transformers

    from horovod_spark_ext.huggingface import HuggingFaceEstimator

    def as_words(batch):
        return {**batch, "text": [f"a{int(a * 20)} b{int(b * 20)}" for a, b in batch["x"]]}

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"{x}{n}" for x in "ab" for n in range(20))]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained("bert")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=len(words), **sizes, **dropouts)
    transformers.BertModel(config).save_pretrained("bert")
    columns = {"source_cols": ["x", "y"], "text_cols": ["text"], "batch_transformation_fn": as_words}
    return HuggingFaceEstimator(model="bert", task="regression", learning_rate=0.01, **columns, **params)


if __name__ == "__main__":
    spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
    df = spark.range(2000).selectExpr("array(rand(1), rand(2)) as x").selectExpr("x", "x[0] - 2 * x[1] as y")
    estimator = globals()[f"with_{sys.argv[1]}"](
        feature_cols=["x"],
        label_cols=["y"],
        num_proc=2,
        epochs=8,
        validation=0.1,
        store=Store.create("store"),
        run_id="first",
    )
    model = estimator.fit(df)
    model.save("model")
    scored = type(model).load("model").transform(df)
    [(error,)] = scored.selectExpr(f"avg(abs(y - {scored.columns[-1]}))").collect()
    print(f"Mean error: {error}")
    try:
        model.plot_history("history.png")
    except ImportError as missing:
        print(missing)
