import pytest
from matplotlib import pyplot
from PIL import Image

from horovod_spark_ext.torch import TorchModel

NAN = float("nan")


@pytest.fixture(autouse=True)
def no_figure_left():
    yield
    pyplot.close("all")


def model_with(first=0, **curves):
    rows = zip(*curves.values(), strict=True)
    epochs = [
        {"epoch": epoch} | {name: value for name, value in zip(curves, row, strict=True) if value is not None}
        for epoch, row in enumerate(rows, first)
    ]
    return TorchModel(epoch_metrics=epochs)


def drawn(figure):
    """By panel and label, each line's points."""
    return {
        axes.get_title(): {
            line.get_label(): [tuple(each) for each in line.get_xydata()] for line in axes.lines
        }
        for axes in figure.axes
    }


def best_of(figure):
    [epoch] = {panel["best epoch"][0][0] for panel in drawn(figure).values()}
    return epoch


def test_a_fits_curves_are_drawn_and_saved(framework, regression, tmp_path):
    model = framework.estimator(epochs=3).fit_on_parquet(**regression.paths)
    figure, epochs = model.plot_history(tmp_path / "history.png"), model.getEpochMetrics()
    for name in ("loss", "val_loss"):
        assert drawn(figure)["loss"][name] == [(each["epoch"] + 1, each[name]) for each in epochs]
    assert best_of(figure) == min(epochs, key=lambda each: each["val_loss"])["epoch"] + 1
    assert Image.open(tmp_path / "history.png").format == "PNG"


def test_the_best_epoch_passes_over_nan_and_gaps_and_follows_the_monitor():
    model = model_with(10, loss=[4, 3, 2, 1], val_loss=[NAN, None, 2, 3], val_accuracy=[0.1, 0.9, 0.5, 0.6])
    assert best_of(model.plot_history()) == 13
    figure = model.plot_history(metrics="accuracy", monitor="val_accuracy", mode="max")
    assert (list(drawn(figure)), best_of(figure)) == (["accuracy"], 12)
    assert best_of(model.plot_history(monitor="val_accuracy")) == 12
    assert best_of(model.plot_history(monitor="loss")) == 14
    with pytest.raises(ValueError, match="'val_score' does not tell what is best"):
        model_with(val_score=[1, 2]).plot_history(monitor="val_score")
    assert best_of(model_with(loss=[2, 1, 3]).plot_history()) == 2
    assert "best epoch" not in drawn(model_with(loss=[NAN]).plot_history())["loss"]


def test_lightnings_names_share_a_panel():
    forked = dict.fromkeys(["train_loss", "train_loss_step", "train_loss_epoch"], (2, 1))
    figure = model_with(
        **forked, **{"val/loss": [1, 2], "$^$ a": [0, 1], "b": [0, 1], "c": [0, 1]}
    ).plot_history()
    figure.canvas.draw()
    assert list(drawn(figure)) == ["loss", "$^$ a", "b", "c"]
    assert list(drawn(figure)["loss"]) == ["train_loss_epoch", "val/loss", "best epoch"]
    figure = model_with(**{"loss/train": [2, 1], "loss/val": [1, 2]}).plot_history()
    assert (list(drawn(figure)), best_of(figure)) == (["loss"], 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metrics": ["auc"]}, r"no metric 'auc'. It has \['loss'\]"),
        ({"monitor": "val_loss"}, r"monitor must be one of \['loss'\]"),
        ({"mode": "best"}, "mode must be 'min' or 'max'"),
    ],
)
def test_a_wrong_name_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        model_with(loss=[1]).plot_history(**arguments)


def test_a_model_built_by_hand_has_nothing_to_plot():
    with pytest.raises(ValueError, match="no epoch metrics"):
        TorchModel().plot_history()
