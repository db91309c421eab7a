"""The new process in which saved pipelines and estimators are loaded."""

import json
import sys
from pathlib import Path

import numpy as np
from pyspark.ml import PipelineModel
from pyspark.sql import SparkSession

from horovod_spark_ext.common.store import Store
from tests.contract.frameworks import FRAMEWORKS, regression_rows
from tests.launch.jobs import InDriver

spark = (
    SparkSession.builder.master("local[1]")
    .config("spark.driver.extraJavaOptions", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
    .config("spark.ui.enabled", "false")
    .getOrCreate()
)
df = spark.createDataFrame(np.column_stack(regression_rows(24)).tolist(), ["a", "b", "c", "y"])
for framework in FRAMEWORKS:
    folder = Path(sys.argv[1], framework.name)
    pipeline = PipelineModel.load(str(folder / "pipeline"))
    estimator = framework.estimator_class().load(str(folder / "estimator"))
    params = {
        estimator.backend: InDriver(),
        estimator.store: Store.create(str(folder.with_name("another store"))),
    }
    found = {
        "predictions": [row.y__output for row in pipeline.transform(df).collect()],
        "weights": framework.weights(
            estimator.fit(pipeline.stages[0].transform(df), params).getModel()
        ).tolist(),
        "kept": {
            "store": estimator.getStore(),
            "backend": estimator.getBackend(),
            "shuffle": estimator.getShuffle(),
            "epochs": [epoch["epoch"] for epoch in pipeline.stages[1].getEpochMetrics()],
        },
    }
    (folder / "found.json").write_text(json.dumps(found))
spark.stop()
