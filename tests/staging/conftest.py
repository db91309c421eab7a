import contextlib
import uuid

import pytest

from horovod_spark_ext.common.store import LocalStore
from horovod_spark_ext.common.util import clear_training_cache
from tests.s3_server import s3  # noqa: F401


@pytest.fixture
def store(tmp_path):
    clear_training_cache()
    return LocalStore(tmp_path / "store")


@pytest.fixture
def spark_jobs(spark):
    """`with spark_jobs() as jobs` fills `jobs` with the ids of the Spark jobs that this thread ran."""
    context = spark.sparkContext

    @contextlib.contextmanager
    def watch():
        group, jobs = uuid.uuid4().hex, []
        context.setLocalProperty("spark.jobGroup.id", group)
        try:
            yield jobs
        finally:
            context.setLocalProperty("spark.jobGroup.id", None)
            context._jsc.sc().listenerBus().waitUntilEmpty()
            jobs += context.statusTracker().getJobIdsForGroup(group)

    return watch


@pytest.fixture
def settings(spark):
    """`with settings({name: value})` changes the shared session for a while."""

    @contextlib.contextmanager
    def change(values):
        before = {name: spark.conf.get(name, None) for name in values}
        try:
            for name, value in values.items():
                spark.conf.set(name, value)
            yield
        finally:
            for name, value in before.items():
                spark.conf.unset(name) if value is None else spark.conf.set(name, value)

    return change
