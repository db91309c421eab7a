"""Trains a LoRA adapter for distilgpt2 on prompts and completions, and exports it for plain peft.

    python examples/lora.py [pairs.jsonl --prompt question --completion answer]

Without a file it learns to rewrite dates, from rows that Spark makes up.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from peft import LoraConfig
from pyspark.sql import DataFrame, SparkSession, functions

from horovod_spark_ext.huggingface import HuggingFaceEstimator


def dates(spark: SparkSession) -> DataFrame:
    return spark.range(20_000).selectExpr(
        "date_format(date_add(date '1970-01-01', int(id)), 'yyyy-MM-dd') || ' is' as prompt",
        "date_format(date_add(date '1970-01-01', int(id)), ' MMMM d, yyyy') as completion",
    )


def main(spark: SparkSession, arguments: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?", help="your rows: a .jsonl file, a .csv with a header, or .parquet")
    parser.add_argument("--prompt", default="prompt", help="the column of prompts")
    parser.add_argument("--completion", default="completion", help="the column of what should follow them")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--rows", type=int, default=640, help="the most rows to take, at random")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--output", default="adapter", help="the folder to export to")
    options = parser.parse_args(arguments)

    if options.file is None:
        df = dates(spark)
    elif (kind := options.file.rstrip("/").rpartition(".")[2]) == "csv":
        df = spark.read.options(header=True, multiLine=True, escape='"').csv(options.file)
    else:
        df = spark.read.load(options.file, "json" if kind in ("json", "jsonl") else "parquet")
    df = df.select(options.prompt, options.completion).dropna().orderBy(functions.rand(0)).limit(options.rows)
    train, test = df.cache().randomSplit([0.98, 0.02], seed=0)

    estimator = HuggingFaceEstimator(
        model=options.model,
        task="causal-lm",
        text_cols=[options.prompt],
        label_cols=[options.completion],  # The loss is on these tokens alone.
        peft_config=LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"),
        learning_rate=2e-3,
        epochs=options.epochs,
        validation=0.1,
        random_seed=0,
    )
    model = estimator.fit(train)
    model.save_pretrained(options.output)

    model.transform(test).show(10, truncate=60)
    print(f"Load it with peft.AutoPeftModelForCausalLM.from_pretrained({options.output!r})")
    return [epoch["val_loss"] for epoch in model.getEpochMetrics()]


if __name__ == "__main__":
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.ui.showConsoleProgress", "false")
    main(builder.config("spark.ui.enabled", "false").getOrCreate())
