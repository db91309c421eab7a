import numpy as np

from data_loaders import Ragged


def test_ragged_rows_are_scaled_picked_and_padded():
    prices = Ragged.from_rows([[1.0, 3.0], [], [7.0]])
    assert (prices.offsets.tolist(), prices.lengths.tolist()) == ([0, 2, 2], [2, 0, 1])
    assert prices.with_values(prices.values - 1).values.tolist() == [0, 2, 6]
    rows, mask = (prices * 2)[np.array([2, 0])].padded()
    assert rows.tolist() == [[14, 0], [2, 6]] and mask.tolist() == [[True, False], [True, True]]
