"""Fits that learn from their rows, whose runs and saved objects hold vocabularies, means and classes."""

import json
import shutil

import pandas as pd

from horovod_spark_ext.common.store import Store
from tests.launch.jobs import InDriver

TABLE = pd.DataFrame(
    {
        "city": ["Oslo", "Lima", None, "Kyiv"] * 6,
        "age": [20.0, None, 40.0] * 8,
        "user": [f"user {number % 5}" for number in range(24)],
        "review": ["good", "bad film", "a good film"] * 8,
        "plan": ["free", "paid", "trial"] * 8,
    }
)
SHARED = {"task": "classification", "label_cols": ["plan"], "batch_size": 4, "random_seed": 0, "verbose": 0}


def table_estimator(**params):
    from horovod_spark_ext.torch import TorchEstimator, tabular_network

    return TorchEstimator(
        model_fn=tabular_network,
        categorical_cols=["city"],
        continuous_cols=["age"],
        feature_cols=["user"],
        hash_cols={"user": 7},
        class_weight="balanced",
        backend=InDriver(),
        **SHARED | params,
    )


def text_estimator(folder):
    from horovod_spark_ext.huggingface import HuggingFaceEstimator
    from tests.huggingface import tiny

    folder.mkdir()
    return HuggingFaceEstimator(model=tiny.bert(folder), text_cols=["review"], backend=InDriver(), **SHARED)


def probabilities(model):
    return [list(each) for each in model.predict(TABLE).probability]


def write(spark, target, scratch):
    rows = scratch / "out" / "rows.parquet"
    rows.parent.mkdir()
    TABLE.to_parquet(rows)
    estimators = {
        "table": table_estimator(store=Store.create(scratch / "store"), run_id="table"),
        "text": text_estimator(scratch / "bert"),
    }
    for name, estimator in estimators.items():
        model = estimator.fit_on_parquet(train_path=rows)
        model.save(str(rows.with_name(name)))
        rows.with_name(f"{name}.json").write_text(json.dumps(probabilities(model)))
    shutil.copytree(scratch / "store" / "runs", rows.with_name("runs"))
    shutil.copytree(rows.parent, target, ignore=shutil.ignore_patterns("*.crc", "workers_*", "logs"))
