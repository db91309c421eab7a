"""The module paths that saved models and checkpoints of earlier releases name."""

# Each module that a release's pickles may name, and the module that has those names now.
MOVED = {
    "horovod_spark_ext.keras.model": "horovod_spark_ext.keras.estimator",
    "horovod_spark_ext.launch.local_backend": "horovod_spark_ext.common.backend",
    "horovod_spark_ext.launch.pickling": "horovod_spark_ext.runtime.pickling",
    "horovod_spark_ext.launch.run": "horovod_spark_ext",
    "horovod_spark_ext.launch.spark_backend": "horovod_spark_ext.common.backend",
    "horovod_spark_ext.launch.worker_context": "horovod_spark_ext",
    "horovod_spark_ext.lightning.horovod_strategy": "horovod_spark_ext.lightning",
    "horovod_spark_ext.lightning.model": "horovod_spark_ext.lightning.estimator",
    "horovod_spark_ext.staging.catalog": "horovod_spark_ext.staging.cache.catalog",
    "horovod_spark_ext.staging.handles": "horovod_spark_ext.staging.cache.handles",
    "horovod_spark_ext.stores.base": "horovod_spark_ext.stores.store",
    "horovod_spark_ext.stores.filesystem": "horovod_spark_ext.stores.store",
    "horovod_spark_ext.torch.bundle": "horovod_spark_ext.torch.saving.bundle",
    "horovod_spark_ext.torch_shared.bundle": "horovod_spark_ext.torch.saving.bundle",
    "horovod_spark_ext.torch_shared.inputs": "horovod_spark_ext.torch.inputs",
    "horovod_spark_ext.torch_shared.objective": "horovod_spark_ext.torch.objective",
    "horovod_spark_ext.torch_shared.references": "horovod_spark_ext.torch.saving.bundle",
    "horovod_spark_ext.training.compression": "horovod_spark_ext",
}
