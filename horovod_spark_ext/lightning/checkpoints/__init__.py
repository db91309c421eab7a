"""A Lightning fit's checkpoints: writing them, resuming from them, and keeping the best epoch's."""
