"""What code on a worker needs from its launch: its rank, progress, GPU and pickling."""
