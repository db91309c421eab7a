import os
import time

import psutil
import pytest

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.runtime import worker_context
from tests.engines import programs


def connect():
    import torch

    from horovod_spark_ext.collectives.torch_engines import TorchCollectives

    return TorchCollectives(worker_context.current(), torch.device("cpu"))


def use_everything():
    import torch

    with connect() as group:
        rank = group.rank
        seen = {
            op: group.allreduce(torch.tensor([rank + 1, -rank]), op).tolist() for op in ("sum", "min", "max")
        }
        seen["strided"] = group.allreduce((torch.arange(6.0) * (rank + 1))[::2]).tolist()
        seen["broadcast"] = group.broadcast(torch.tensor([rank + 10]), root=1).tolist()
        with torch.inference_mode():
            seen["small"] = group.allgather_object({"rank": rank})
        seen["uneven"] = [
            group.allgather_object("x" * length * rank) for length in (*range(1980, 2030), 10**5)
        ]
        seen["object"] = group.broadcast_object(["from", rank], root=1)
        own = torch.ones(1)
        torch.distributed.all_reduce(own)
        seen["users_own"] = own.item()
        seen["threads"] = torch.get_num_threads()
        sockets = psutil.Process().net_connections("inet")
        seen["listening"] = {entry.laddr.ip for entry in sockets if entry.status == psutil.CONN_LISTEN}
        group.barrier()
    return seen, torch.distributed.is_initialized()


def test_two_workers_agree_on_every_operation_and_listen_on_loopback_only():
    expected = {
        "sum": [3, -1],
        "min": [1, -1],
        "max": [2, 0],
        "strided": [0, 6, 12],
        "broadcast": [11],
        "small": [{"rank": 0}, {"rank": 1}],
        "uneven": [["", "x" * length] for length in (*range(1980, 2030), 10**5)],
        "object": ["from", 1],
        "users_own": 2,
        "threads": 1,
        "listening": {"127.0.0.1"},
    }
    assert LocalBackend(2, env={"OMP_NUM_THREADS": "1"}).run(use_everything) == [(expected, False)] * 2


def test_a_changed_message_from_a_peer_runs_no_code(tmp_path):
    found = LocalBackend(2).run(programs.receive_changed_messages, ("native", "torch", tmp_path))
    programs.assert_refused(found, tmp_path)


def test_the_first_cause_is_raised_even_when_a_peer_reports_the_closed_connection_first(capsys):
    def job():
        group = connect()
        if group.rank == 0:
            group.barrier()
        try:
            raise ValueError("the real cause")
        finally:
            group.close()
            time.sleep(1)

    with pytest.raises(WorkerError, match=r"rank 1 .* ValueError: the real cause"):
        LocalBackend(2).run(job)
    assert "[0]<stderr>:Lost a peer, and raised RuntimeError" in capsys.readouterr().err


@pytest.mark.release
def test_a_collective_that_a_rank_never_joins_ends_at_the_timeout():
    def job():
        import dataclasses

        import torch

        from horovod_spark_ext.collectives.torch_engines import TorchCollectives

        context = worker_context.current()
        context.exchange("imported", "")
        with TorchCollectives(dataclasses.replace(context, timeout=2), torch.device("cpu")) as group:
            time.sleep(600 * group.rank)
            group.barrier()

    with pytest.raises(WorkerError, match=r"rank 0 .*Timed out"):
        LocalBackend(2).run(job)


def test_a_lone_worker_in_the_driver_makes_no_group():
    import torch

    before = dict(os.environ)
    with worker_context.bound(worker_context.of_thread, worker_context.WorkerContext()), connect() as group:
        assert not torch.distributed.is_initialized()
        assert group.allreduce(torch.tensor([2.0])).tolist() == [2.0]
        assert (group.allgather_object("a"), group.broadcast_object("b")) == (["a"], "b")
        with pytest.raises(ValueError, match="'mean'"):
            group.allreduce(torch.ones(1), "mean")
    assert dict(os.environ) == before
