"""A Spark Connect server on loopback, with an executor process. It prints its URL and runs until EOF."""

import socket
import sys
from pathlib import Path

from tests.cluster.sessions import local_cluster


def main():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    conf = {
        "spark.master": "local-cluster[1,2,1024]",
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
    }
    with local_cluster(Path.cwd(), **conf):
        print(f"sc://127.0.0.1:{port}", flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
