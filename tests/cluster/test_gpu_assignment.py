"""One executor with four cores, whose discovery script reports GPUs 2 and 3. No real GPU is needed."""

import pyspark
import pytest

from horovod_spark_ext.common.backend import SparkBackend
from horovod_spark_ext.runtime import worker_context
from horovod_spark_ext.runtime.worker_context import choose_gpu
from horovod_spark_ext.task import get_available_devices
from tests.cluster import sessions

pytestmark = pytest.mark.usefixtures("spark")


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    script = folder / "find-gpus.sh"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["2", "3"]}'\n""")
    script.chmod(0o755)
    conf = {
        "spark.master": "local-cluster[1,4,1024]",
        "spark.worker.resource.gpu.discoveryScript": script,
        "spark.worker.resource.gpu.amount": "2",
        "spark.executor.resource.gpu.amount": "2",
        "spark.executor.cores": "4",
        "spark.task.resource.gpu.amount": "0.5",
        "spark.executorEnv.CUDA_VISIBLE_DEVICES": "2,3",
    }
    with sessions.local_cluster(folder, **conf) as session:
        yield session


def assignment():
    context = worker_context.current()
    return get_available_devices(), choose_gpu(context, 2), context.threads


def test_a_task_given_gpu_3_takes_index_1_of_the_visible_2_and_3_also_when_tasks_share():
    assert sorted(SparkBackend(4).run(assignment)) == [(["2"], 0, 1)] * 2 + [(["3"], 1, 1)] * 2


@pytest.mark.skipif(pyspark.__version__.startswith("3."), reason="mapInArrow takes a profile from Spark 4")
def test_a_resource_profile_gives_each_worker_a_whole_gpu_and_its_share_of_the_cores():
    assert sorted(SparkBackend(2).run(assignment)) == [(["2"], 0, 2), (["3"], 1, 2)]


def test_workers_that_use_no_gpu_see_none_and_keep_the_ordinary_slots():
    results = SparkBackend(2).run(assignment, env={"CUDA_VISIBLE_DEVICES": ""})
    assert [(index, threads) for _, index, threads in results] == [(None, 1)] * 2
