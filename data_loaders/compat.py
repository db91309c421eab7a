"""What differs between the supported versions of pyarrow, from 14 on."""

import pyarrow as pa

from data_loaders.decode.arrow import Array

# Before version 15, pyarrow neither writes the checksums of Parquet pages nor verifies them.
HAS_CHECKSUMS = int(pa.__version__.partition(".")[0]) >= 15
WRITE_CHECKSUMS = {"write_page_checksum": True} if HAS_CHECKSUMS else {}
VERIFY_CHECKSUMS = {"page_checksum_verification": True} if HAS_CHECKSUMS else {}


def column_lines(batch: pa.RecordBatch) -> Array | None:
    """Number columns of one type as the lines of an array. None if one has a null, or before pyarrow 16."""
    if not hasattr(batch, "to_tensor"):
        return None
    try:
        lines: Array = batch.to_tensor(row_major=False).to_numpy().T
    except pa.ArrowTypeError:
        return None
    return lines
