"""The training loops on a worker: the built-in one, and the context of a `train_fn`."""
