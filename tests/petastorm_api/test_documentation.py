from data_loaders.petastorm import make_reader
from data_loaders.petastorm_format import cell_files, inert_pickle, schema


def test_the_stated_limits_are_the_real_ones():
    for statement in (
        f"{inert_pickle.MAX_SCHEMA_BYTES >> 20} MiB, {inert_pickle.MAX_SCHEMA_OPCODES:,} pickle instructions",
        f"{inert_pickle.MAX_SCHEMA_DEPTH} levels",
        f"{cell_files.MAX_DIMENSIONS} dimensions",
        f"{cell_files.MAX_IMAGE_PIXELS:,} pixels",
        f"cell {cell_files.MAX_CELL_BYTES >> 30} GiB",
        f"together {schema.MAX_COLUMN_BYTES >> 30} GiB",
    ):
        assert statement in " ".join(make_reader.__doc__.split())
