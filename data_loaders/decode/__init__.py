"""Arrow columns to NumPy arrays: types, nulls, nesting and ragged values."""
