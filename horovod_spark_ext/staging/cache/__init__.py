"""The cache of staged datasets: what it holds, and whether a frame's rows are among them."""
