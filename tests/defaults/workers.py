"""What the tests of failing and listening workers send to them. It imports no framework."""

import glob
import os
import time

import psutil
from fsspec import register_implementation
from fsspec.implementations.local import LocalFileSystem

from horovod_spark_ext.stores.store import FilesystemStore


class LaggingFileSystem(LocalFileSystem):
    """A remote store whose checkpoints arrive only well after a worker has failed."""

    protocol = "lagging"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("lagging://"))

    def pipe_file(self, path, value, **options):
        run, is_checkpoint, _ = path.partition("/recovery/")
        if is_checkpoint and not os.path.exists(f"{run}/../released"):
            deadline = time.monotonic() + 60
            while not glob.glob(f"{run}/workers_*/mail-*/ended.*") and time.monotonic() < deadline:
                time.sleep(0.05)
            time.sleep(3.5)  # The driver, and then each supervisor, polls a remote store once a second.
            self.touch(f"{run}/../released")
        return super().pipe_file(path, value, **options)


class LaggingStore(FilesystemStore):
    """Unpickling it imports this module, which registers the protocol."""


register_implementation("lagging", LaggingFileSystem, clobber=True)


def listening_addresses():
    connections = psutil.Process().net_connections("tcp")
    return [each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN]


def join_a_process_group():
    import torch

    torch.distributed.init_process_group("gloo")
    total = torch.ones(())
    torch.distributed.all_reduce(total)
    addresses = listening_addresses()
    torch.distributed.barrier()
    return total.item(), addresses
