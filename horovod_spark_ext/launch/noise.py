"""The lines that frameworks print as they start, and that ask nothing of the user."""

from __future__ import annotations

import re

# The level, then the date, the thread and the source file, in the layouts of Abseil and of older TensorFlow.
_NATIVE = r"(?:{0}\d{{4}} [\d:.]+ +\d+ |[\d-]+ [\d:.]+: {0} \S*?)"
_NOISE = re.compile(
    "|".join(
        (
            _NATIVE.format("I") + r"\S+\.(?:cc|h):",  # Abseil for Python has this layout too.
            _NATIVE.format("[WE]") + r"(?:cuda_(?:blas|dnn|driver|fft|platform)|computation_placer)\.cc:",
            r"WARNING: All log messages before absl::InitializeLog\(\)",
            # The second line of one of TensorFlow's notices.
            r"To enable the following instructions: ",
            r"\[Gloo\] Rank \d+ is connected to \d+ peer ranks",
        )
    )
)


def is_noise(line: str) -> bool:
    return _NOISE.match(line) is not None
