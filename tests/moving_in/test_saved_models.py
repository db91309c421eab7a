"""Models that real horovod.spark saved must predict here what they did there. `make.py` wrote the files."""

import base64
import json
import shutil
import sys
from functools import cache

import keras
import numpy as np
import pytest
import torch
from pyspark.ml import PipelineModel

from horovod_spark_ext import load_horovod_pipeline
from horovod_spark_ext.keras import KerasModel
from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.lightning import LightningModel
from horovod_spark_ext.torch import TorchEstimator, TorchModel
from tests.manual import blocks, runs, take
from tests.moving_in.make import FILES, frame, predictions

CLASSES = {"torch": TorchModel, "lightning": LightningModel, "keras": KerasModel}
CARRY = "cannot be rebuilt here.*{}.*Carrying the weights over"

release = pytest.mark.release
on_python_3_11 = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="The files hold its bytecode")


@pytest.fixture(scope="module")
def saved(spark, tmp_path_factory):
    """The path of a saved model, such as "torch/several"."""
    root = tmp_path_factory.mktemp("horovod")
    unpack = cache(lambda archive: shutil.unpack_archive(FILES / f"{archive}.tar.xz", root / archive))

    def path(name):
        unpack(name.partition("/")[0])
        return root / name

    return path


@pytest.fixture(autouse=True)
def without_horovod(monkeypatch):
    monkeypatch.setitem(sys.modules, "horovod", None)


def check(model, spark, path):
    expected, found = json.loads(path.with_suffix(".json").read_text()), predictions(model, frame(spark))
    assert {name: found[name][0] for name in found} == {name: expected[name][0] for name in expected}
    for name, (_, values) in expected.items():
        assert np.ptp(np.array(values, float)) > 0
        np.testing.assert_allclose(found[name][1], values, rtol=1e-4, atol=1e-5, err_msg=name)


def with_param(source, folder, name, pickled):
    metadata = json.loads((source / "metadata/part-00000").read_text())
    metadata["paramMap"][name] = base64.b64encode(pickled).decode()
    (folder / "metadata").mkdir(parents=True)
    (folder / "metadata/part-00000").write_text(json.dumps(metadata))
    return folder


MODELS = [
    "torch/several",
    pytest.param("torch/torchscript", marks=release),
    "lightning/hooked",
    pytest.param("lightning/script", marks=[release, on_python_3_11]),
    "keras/two_heads",
    pytest.param("keras/rounded", marks=release),
    pytest.param("keras/classes", marks=release),
]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_horovod_spark_gives_the_same_predictions(spark, saved, name):
    check(CLASSES[name.partition("/")[0]].load(saved(name)), spark, saved(name))


@release
@pytest.mark.parametrize("name", MODELS)
def test_it_still_does_after_it_is_saved_in_our_format(spark, saved, tmp_path, name):
    kind = CLASSES[name.partition("/")[0]]
    kind.load(saved(name)).save(tmp_path / "new")
    check(kind.load(tmp_path / "new"), spark, saved(name))


@on_python_3_11
@runs("recipes/from-horovod", only=[1])
def test_the_manual_opens_a_pipeline_which_spark_loads_once_it_is_saved_again(spark, saved, tmp_path):
    code = take("recipes/from-horovod", only=[1])
    paths = {"old/model": saved("torch/several"), "old/pipeline": saved("torch/pipeline"), "new": tmp_path}
    for old, new in paths.items():
        assert f'"/models/{old}' in code
        code = code.replace(f'"/models/{old}', f'"{new}')
    exec(code, {})
    check(PipelineModel.load(str(tmp_path / "pipeline")), spark, saved("torch/pipeline"))


def test_the_fit_comes_along(saved):
    model = TorchModel.load(saved("torch/several"))
    [group] = model.getOptimizer().param_groups
    assert list(map(id, group["params"])) == list(map(id, model.getModel().parameters()))
    assert group["lr"] == 0.003
    assert {int(each["step"]) for each in model.getOptimizer().state.values()} == {8}
    assert [each["epoch"] for each in model.getHistory()] == [0, 1]
    assert model.uid == json.loads(saved("torch/several/metadata/part-00000").read_text())["uid"]


@release
@pytest.mark.parametrize("name", ["torch/torchscript", "keras/rounded"])
def test_it_can_be_evaluated_with_a_loss(spark, saved, name):
    model, df = CLASSES[name.partition("/")[0]].load(saved(name)), frame(spark)
    [label] = model.getLabelColumns()
    rows = model.setRawOutputs(True).transform(df).collect()
    expected = np.mean([(row[label] - row[f"{label}__output"]) ** 2 for row in rows])
    loss = "mse" if isinstance(model, KerasModel) else torch.nn.MSELoss()
    assert model.evaluate(df, loss=loss, num_proc=1)["loss"] == pytest.approx(expected, rel=1e-4)


@release
def test_raw_outputs_of_keras_are_all_the_values_of_which_horovod_spark_kept_the_first(spark, saved):
    [(_, first)] = json.loads(saved("keras/classes.json").read_text()).values()
    [(_, values)] = predictions(
        KerasModel.load(saved("keras/classes")).setRawOutputs(True), frame(spark)
    ).values()
    assert np.shape(values) == (16, 3)
    assert [round(each[0]) for each in values] == first


@pytest.mark.parametrize(
    ("load", "name", "message"),
    [
        (TorchModel.load, "keras/rounded", "Open it with horovod_spark_ext.keras.estimator.KerasModel.load"),
        (TorchModel.load, "lightning/hooked", "Open it with horovod_spark_ext.lightning"),
        (TorchEstimator.load, "torch/several", "Open it with horovod_spark_ext.torch"),
        (TorchEstimator.load, "torch/estimator", "build the estimator again"),
        (TorchModel.load, "torch/subclass", "Derive that class"),
        (TorchModel.load, "torch/pipeline", "PipelineModel, and TorchModel.load cannot read that"),
        (load_horovod_pipeline, "torch/several", "not a PipelineModel"),
    ],
)
def test_another_class_is_refused(saved, load, name, message):
    with pytest.raises(ValueError, match=message):
        load(saved(name))


@release
def test_a_subclass_opens_what_its_forerunner_saved(spark, saved):
    class Own(TorchModel):
        pass

    model = Own.load(saved("torch/subclass"))
    assert type(model) is Own
    check(model, spark, saved("torch/subclass"))


def test_a_class_that_does_not_import_is_named(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "tests.moving_in.torch_networks", None)
    with pytest.raises(RuntimeError, match=CARRY.format("tests.moving_in.torch_networks")):
        TorchModel.load(saved("torch/several"))


@pytest.mark.parametrize(("version", "text"), json.loads((FILES / "functions.json").read_text()).items())
def test_only_the_bytecode_of_this_python_is_run(saved, tmp_path, version, text):
    source, function = saved("torch/torchscript"), base64.b64decode(text)
    as_loss = with_param(source, tmp_path / "loss", "loss", function)
    if version == "{}.{}".format(*sys.version_info):
        assert TorchModel.load(as_loss).getLoss()(torch.tensor([3.0, 5.0]), 1) == 6
        return
    with pytest.warns(UserWarning, match="The loss .* another version of Python .* is left out"):
        assert TorchModel.load(as_loss).getLoss() is None
    with pytest.raises(RuntimeError, match=CARRY.format("another version of Python")):
        TorchModel.load(with_param(source, tmp_path / "model", "model", function))


@release
def test_a_layer_from_a_keras_2_script_is_replaced_by_its_port(spark, saved):
    from tests.moving_in.keras_networks import Scale

    with pytest.raises(RuntimeError, match=CARRY.format("custom_object_scope")):
        KerasModel.load(saved("keras/script"))
    with keras.saving.custom_object_scope({"Scale": Scale}):
        model = KerasModel.load(saved("keras/script"))
    check(model, spark, saved("keras/script"))


@release
@pytest.mark.parametrize(
    ("kind", "cause"), [("lightning", "pytorch_lightning.loggers.base"), ("keras", "Lambda")]
)
def test_the_weights_of_a_refused_model_are_carried_over(spark, saved, monkeypatch, kind, cause):
    from tests.moving_in.keras_networks import with_lambda
    from tests.moving_in.lightning_networks import Hooked

    class Plain(Hooked):
        """Here a model that is made by hand runs its hooks, and matches inputs by name."""

        predict_step = Hooked.__base__.predict_step
        on_after_batch_transfer = Hooked.__base__.on_after_batch_transfer

    path = saved(f"{kind}/refused")
    with pytest.raises(RuntimeError, match=CARRY.format(cause)):
        CLASSES[kind].load(path)
    monkeypatch.chdir(path.parent)
    network = with_lambda() if kind == "keras" else Plain()
    [code] = (each for each in blocks("docs/recipes/from-horovod.md") if "set_weights" in each)
    [line] = (each for each in code.splitlines() if each.endswith("# Keras") == (kind == "keras"))
    exec(line, {"network": network, "numpy": np, "torch": torch})
    if kind == "keras":
        model = KerasModel(model=network, feature_columns=["features"], label_columns=["amount"])
        df = frame(spark)
    else:
        model = LightningModel(
            model=network, feature_columns=["b", "a", "features"], label_columns=["amount", "kind"]
        )
        model.setInputShapes([[-1, 1], [-1, 1], [-1, 4]])
        df = frame(spark).selectExpr("id", "a AS b", "b AS a", "features")
    found = predictions(model, df)
    for name, (column_type, values) in json.loads(path.with_suffix(".json").read_text()).items():
        rounded = found[name][1] if column_type == "vector" else np.rint(found[name][1])
        np.testing.assert_allclose(rounded, values, atol=1e-5)


# Keras 3 lacks these, or would give other results.
REFUSED_LAYERS = {
    "ThresholdedReLU": "ThresholdedReLU",
    "LocallyConnected1D": "LocallyConnected1D",
    "time_major": "time_major",
    "Lambda": "Lambda",
    "Lambda of a function": "Lambda",
    "operator": "TFOpLambda",
    "slice": "SlicingOpLambda",
    "shared with a nested model": "shares a layer",
    "masked Softmax": "gets a mask",
    "masked stack": "gets a mask",
    "masked mean of sequences": "gets a mask",
    "masked nested": "gets a mask",
    "masked Add in a nested model": "gets a mask",
    "masked Add after a nested model": "gets a mask",
    "masked TimeDistributed": "gets a mask",
    **{
        f"{merge} of {masks}": "gets a mask"
        for merge in ("Add", "Multiply", "Concatenate")
        for masks in ("two masks", "a mask and none")
    },
}


def layer_names():
    from tests.moving_in.keras_networks import LAYERS

    quick = ("Dense hard_sigmoid", "Softmax of two axes", "nested", "Add of two masks")
    return [pytest.param(name, marks=() if name in quick else release) for name in LAYERS]


@pytest.mark.parametrize("name", layer_names())
def test_a_layer_of_keras_2_computes_the_same_or_is_refused(saved, name):
    path = saved(f"keras_layers/{name}")
    if name in REFUSED_LAYERS:
        with pytest.raises(RuntimeError, match=CARRY.format(REFUSED_LAYERS[name])):
            KerasModel.load(path)
        return
    expected = json.loads(saved("keras_layers/expected.json").read_text())
    # As for `transform` and `save`, the network goes through the `.keras` format.
    network = Archive.of(KerasModel.load(path).getModel()).load()
    rows = np.array(expected["rows"], "float32").reshape(-1, 1, *network.input_shape[1:])
    found = [keras.ops.convert_to_numpy(network(row, training=False))[0] for row in rows]
    np.testing.assert_allclose(found, expected["outputs"][name], rtol=1e-4, atol=1e-5)
