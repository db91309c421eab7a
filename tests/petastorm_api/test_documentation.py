import re

from data_loaders.petastorm.spark import SparkDatasetConverter
from data_loaders.petastorm_format import limits
from tests.conftest import ROOT

PAGE = (ROOT / "docs" / "petastorm.md").read_text(encoding="utf-8")


def test_the_examples_run(spark, tmp_path):
    names = {"spark": spark, "url": (tmp_path / "photos").as_uri(), "cache_url": tmp_path.as_uri()}
    try:
        for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
            exec(example, names)
    finally:
        spark.conf.unset(SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF)
    assert (len(names["batch"]["label"]), len(names["converter"])) == (25, 1000)


def test_the_stated_limits_are_the_real_ones():
    for statement in (
        f"{limits.MAX_SCHEMA_BYTES >> 20} MiB, {limits.MAX_SCHEMA_OPCODES:,} pickle instructions",
        f"{limits.MAX_SCHEMA_DEPTH} levels",
        f"field | {limits.MAX_DIMENSIONS} |",
        f"{limits.MAX_IMAGE_PIXELS:,} pixels",
        f"cell | {limits.MAX_CELL_BYTES >> 30} GiB",
        f"together | {limits.MAX_COLUMN_BYTES >> 30} GiB",
    ):
        assert statement in PAGE
