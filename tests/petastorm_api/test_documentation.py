from data_loaders.petastorm.spark import SparkDatasetConverter
from data_loaders.petastorm_format import cell_files, inert_pickle, schema
from tests.conftest import ROOT
from tests.manual import blocks, run_part, runs

PAGE = (ROOT / "docs" / "petastorm.md").read_text(encoding="utf-8")


@runs("petastorm")
def test_the_examples_run(spark, tmp_path):
    names = {"spark": spark, "url": (tmp_path / "photos").as_uri(), "cache_url": tmp_path.as_uri()}
    try:
        for example in blocks("docs/petastorm.md"):
            run_part("petastorm", example, names)
    finally:
        spark.conf.unset(SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF)
    assert (len(names["batch"]["label"]), len(names["converter"])) == (25, 1000)


def test_the_stated_limits_are_the_real_ones():
    for statement in (
        f"{inert_pickle.MAX_SCHEMA_BYTES >> 20} MiB, {inert_pickle.MAX_SCHEMA_OPCODES:,} pickle instructions",
        f"{inert_pickle.MAX_SCHEMA_DEPTH} levels",
        f"field | {cell_files.MAX_DIMENSIONS} |",
        f"{cell_files.MAX_IMAGE_PIXELS:,} pixels",
        f"cell | {cell_files.MAX_CELL_BYTES >> 30} GiB",
        f"together | {schema.MAX_COLUMN_BYTES >> 30} GiB",
    ):
        assert statement in PAGE
