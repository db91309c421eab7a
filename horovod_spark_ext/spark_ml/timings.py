"""The account of a fit's time that its model carries."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from horovod_spark_ext.training.timing import Spent

logger = logging.getLogger(__name__)

_STARVED_SHARE = 0.2
_STARVED_SECONDS = 2.0  # Less is not worth anyone's attention.


def account(total: float, staging: float, lost: float, ranks: Sequence[Spent]) -> dict[str, float]:
    """Seconds that add up to ``total``. All ranks wait for the slowest, so its wait for data counts."""
    training, checkpoints = ranks[0].training, ranks[0].checkpoints
    rank = max(range(len(ranks)), key=lambda rank: ranks[rank].data)
    data = min(ranks[rank].data, training - checkpoints)
    if data > max(_STARVED_SHARE * training, _STARVED_SECONDS):
        logger.warning(
            "Worker rank %d waited for data for %.0f%% of the training time (%.1f s of %.1f s). If its rows "
            "fit in memory, pass inmemory_cache_all=True. If the store is slow or has images, raise "
            "train_reader_num_workers. A slow transformation_fn gains from batch_transformation_fn or "
            "reader_pool_type='process'.",
            rank,
            100 * data / training,
            data,
            training,
        )
    return {
        "staging": staging,
        "start": total - staging - lost - training,
        "data": data,
        "compute": training - data - checkpoints,
        "checkpoints": checkpoints,
        "lost": lost,
    }
