import time

import numpy as np
import pytest

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.runtime import worker_context
from tests.engines import programs


def in_branches(collectives):
    """Two calls that share no data, and that become ready in another order on each rank."""
    import tensorflow as tf

    def late(rank, value):
        time.sleep(0.3 * (rank == collectives.rank))
        return value

    def branch(rank, variable):
        def reduced():
            variable.assign_add(1.0)
            own = tf.numpy_function(late, [rank, variable.read_value()], tf.float32, stateful=False)
            return collectives.allreduce(tf.reshape(own, []))

        return tf.cond(variable > 0, reduced, lambda: 0.0)

    variables = [tf.Variable(1.0), tf.Variable(99.0)]
    return tf.function(lambda: [branch(rank, each) for rank, each in enumerate(variables)])


def exercise():
    import tensorflow as tf

    from horovod_spark_ext.collectives.tensorflow_engines import TensorFlowCollectives

    tf.config.threading.set_inter_op_parallelism_threads(4)
    context = worker_context.current()
    with TensorFlowCollectives(context) as collectives:
        own = tf.constant([1.0, -2.0]) * (context.rank + 1)
        seen = {op: collectives.allreduce(own, op).numpy().tolist() for op in ("sum", "min", "max")}
        seen["traced"] = tf.function(collectives.allreduce)(own).numpy().tolist()
        seen["broadcast"] = collectives.broadcast(own, 1).numpy().tolist()
        seen["gathered"] = collectives.allgather_object("x" * 5000 * context.rank)
        rows = tf.function(collectives.allgather)(tf.ones((2 * context.rank, 1)) * context.rank)
        seen["rows"] = rows.numpy().tolist()
        # Larger than the sockets' buffers, and not a multiple of the ranks.
        large = np.arange(5_000_001, dtype=np.float64)
        seen["large"] = np.array_equal(collectives.allreduce(large * (context.rank + 1)), large * 3)
        seen["nested"] = [float(each) for each in in_branches(collectives)()]
        collectives.barrier()
        context.exchange("ready", "")
        collectives._timeout = 0.5  # Starting up needs the longer one.
        collectives._previous.settimeout(0.5)
        if context.rank == 0:
            began = time.monotonic()
            with pytest.raises(TimeoutError) as caught, collectives.time_limit():
                tf.function(collectives.allreduce)(own)
            seen["timeout"] = str(caught.value), time.monotonic() - began
        context.exchange("done", "")
    return seen


@pytest.mark.release
def test_collectives_agree_and_one_that_a_rank_never_joins_times_out():
    first, second = LocalBackend(2, timeout=200).run(exercise)

    message, waited = first.pop("timeout")
    assert "Rank 0 waited 0.5 s" in message
    assert waited >= 0.5
    assert first == second
    assert first == {
        "sum": [3, -6],
        "min": [1, -4],
        "max": [2, -2],
        "traced": [3, -6],
        "rows": [[1], [1]],
        "large": True,
        "nested": [4, 200],
        "broadcast": [2, -4],
        "gathered": ["", "x" * 5000],
    }


@pytest.mark.release
def test_a_changed_message_from_a_peer_runs_no_code(tmp_path):
    found = LocalBackend(2).run(programs.receive_changed_messages, ("native", "tensorflow", tmp_path))
    programs.assert_refused(found, tmp_path)
