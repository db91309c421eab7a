"""Columns of one type are read as one block, which must change nothing that a user sees."""

from itertools import islice

import numpy as np
import pytest

from data_loaders import BatchReader, ColumnOptions, open_dataset
from tests.reading.parquet import read_all, write

ROWS = 300


def columns(**replaced):
    ids = np.arange(ROWS)
    kinds = {"f": np.float32, "i": np.int64, "u": np.uint16}
    made = {f"{kind}{n}": (ids * 7 + n).astype(dtype) for n in range(5) for kind, dtype in kinds.items()}
    return {"id": ids, **made, "text": [str(each) for each in ids], **replaced}


@pytest.mark.parametrize("start_row", [0, 70])
def test_shuffled_rows_stay_whole_and_in_the_order_of_one_column(tmp_path, start_row):
    path = write(tmp_path / "a", stored := columns(), row_group_size=40)
    options = {"batch_size": 10, "shuffle_buffer_size": 90, "window_bytes": 100, "start_row": start_row}
    whole, ids = (BatchReader(open_dataset(path, columns=names), **options) for names in (None, ["id"]))
    for batch, alone in islice(zip(whole, ids, strict=True), 40):
        assert list(batch._fields) == list(stored)
        for name, values in batch._asdict().items():
            np.testing.assert_array_equal(values, np.asarray(stored[name])[alone.id])
            assert values.flags.carray
            assert name == "text" or values.dtype == stored[name].dtype


def test_a_null_and_a_nan_are_still_told_by_their_column(tmp_path, caplog):
    nan = np.r_[np.zeros(ROWS - 1), np.nan].astype(np.float32)
    path = write(tmp_path / "a", columns(i2=[*range(ROWS - 1), None], f3=nan), row_group_size=40)
    with pytest.raises(ValueError, match=r"'i2'.*null"):
        read_all(open_dataset(path))
    found = read_all(open_dataset(path, options=ColumnOptions(on_null=-1)))
    assert found["i2"].tolist() == [*range(ROWS - 1), -1]
    assert "Column 'f3' has 1 NaN" in caplog.text
