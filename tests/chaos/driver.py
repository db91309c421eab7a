"""A driver in a process of its own, to be killed or to see a private disk."""

import json
import sys
from pathlib import Path

from tests.chaos.faults import BY_NAME
from tests.chaos.play import Player
from tests.chaos.scene import Scene


def main(action, name, seed, folder):
    fault, spark = BY_NAME[name], None
    if action == "play":
        Path(folder, name, "ending").write_text(json.dumps(Player(folder, seed).play(fault)))
        return
    if fault.backend == "spark":
        from pyspark.sql import SparkSession

        builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
        spark = builder.config("spark.driver.extraJavaOptions", "-XX:TieredStopAtLevel=1").getOrCreate()
    Scene(fault, seed, Path(folder, name)).fit(spark)


if __name__ == "__main__":
    main(*sys.argv[1:])
