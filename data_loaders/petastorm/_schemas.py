"""The fields that a reader offers, and those that it was asked for."""

import warnings

import pyarrow as pa

from data_loaders.column_types import element_type
from data_loaders.dataset import Dataset
from data_loaders.decoding import is_encoded
from data_loaders.petastorm._options import Fields
from data_loaders.petastorm._values import inferred_field
from data_loaders.petastorm_format import PetastormMetadataError, Unischema


def dataset_schema(dataset: Dataset, batched: bool) -> Unischema:
    """The stored Unischema for a reader of rows. A batch reader gives columns as Parquet has them."""
    stored = dataset.arrow_schema
    if dataset.unischema is None:
        return Unischema("inferred_schema", map(inferred_field, stored))
    # A single file of a partitioned dataset is read without the folders above it.
    names = [name for name in dataset.unischema.fields if name in stored.names]
    if not names:
        raise PetastormMetadataError(
            f"The Petastorm schema of {dataset.url} has the fields {list(dataset.unischema.fields)}, but its "
            f"files have {stored.names}. Write the dataset again, or remove its _common_metadata file."
        )
    if not batched:
        return Unischema(dataset.unischema._name, [dataset.unischema.fields[name] for name in names])
    return Unischema(dataset.unischema._name, [inferred_field(stored.field(name)) for name in names])


def chosen_schema(dataset: Dataset, schema: Unischema, wanted: Fields, batched: bool) -> Unischema:
    stored = dataset.arrow_schema
    wanted = list(wanted or ())
    if not wanted:
        nested = [
            name for name in schema.fields if pa.types.is_nested(element_type(stored.field(name).type)[0])
        ]
        if nested:
            warnings.warn(
                f"Leaving out the struct and map columns {nested}. Name them in schema_fields to get them as "
                "Python objects.",
                stacklevel=4,
            )
        chosen = Unischema(schema._name, [f for name, f in schema.fields.items() if name not in nested])
    else:
        chosen = schema.create_schema_view(wanted)
    if not chosen.fields:
        raise ValueError(f"schema_fields={wanted} leaves none of {list(schema.fields)} in {dataset.url}.")
    if batched and dataset.unischema is not None:
        declared = dataset.unischema.fields
        if encoded := [name for name in chosen.fields if is_encoded(stored.field(name).type, declared[name])]:
            warnings.warn(
                f"make_batch_reader gives the columns {encoded} as encoded bytes. make_reader decodes them.",
                stacklevel=4,
            )
    return chosen
