"""A network of any size in each framework, and its whole life on a session."""

import numpy as np

from tests.contract.frameworks import Keras, Torch, regression_rows

X, Y = regression_rows(8)
WIDTH_OF_1_5_GB = 19_400


def wide_network(framework, width):
    """Two layers whose weights do not compress, and one to a single output."""
    if isinstance(framework, Keras):
        import keras

        layers = [keras.layers.Dense(units) for units in (width, width, 1)]
        network = keras.Sequential([keras.Input((3,)), *layers])
        return {"model": network, "optimizer": keras.optimizers.SGD(1e-6)}
    import torch

    network = torch.nn.Sequential(*map(torch.nn.Linear, (3, width, width), (width, width, 1)))
    optimizer = torch.optim.SGD(network.parameters(), 1e-6)
    return {"model": network, "optimizer": optimizer, "loss": torch.nn.MSELoss()}


def arrays_of(framework, network):
    if isinstance(framework, Keras):
        return network.get_weights()
    return [each.detach().numpy().T for each in network.parameters()]


def through_layers(arrays):
    x = X
    for weight, bias in zip(arrays[::2], arrays[1::2], strict=True):
        x = x @ weight + bias
    return x.ravel()[np.argsort(Y)]


def fit_score_save_and_load(spark, framework, width, store, path):
    """Check each step against NumPy, and return the bytes of the weights."""
    df = spark.createDataFrame(list(zip(X.tolist(), Y.tolist(), strict=True)), "x array<float>, y float")

    def check_scores(model):
        rows = sorted(model.transform(df.coalesce(1)).select("y", "y__output").collect())
        np.testing.assert_allclose([output for _, output in rows], expected, atol=1e-4)

    estimator = framework.estimator(num_proc=1, store=store, batch_size=8, **wide_network(framework, width))
    untrained = through_layers(arrays_of(framework, estimator.getModel()))
    model = estimator.fit(df)
    del estimator
    trained = arrays_of(framework, model.getModel())
    expected = through_layers(trained)
    assert not np.array_equal(expected, untrained)
    check_scores(model)
    model.save(str(path))
    model = type(model).load(str(path))
    assert all(map(np.array_equal, arrays_of(framework, model.getModel()), trained))
    size = sum(each.nbytes for each in trained)
    del trained
    check_scores(model)
    return size


def check_model_in_store(spark, store, path):
    """Fit a network of 10 MB from a `model_fn`, and check each use of its model against NumPy."""
    import torch

    df = spark.createDataFrame(list(zip(X.tolist(), Y.tolist(), strict=True)), "x array<float>, y float")
    estimator = Torch().estimator(
        model=None,
        optimizer=None,
        model_fn=lambda: torch.nn.Sequential(*map(torch.nn.Linear, (3, 1600, 1600), (1600, 1600, 1))),
        learning_rate=1e-6,
        num_proc=2,
        store=store,
    )
    model = estimator.fit(df)
    model.save(str(path))
    models = model, type(model).load(str(path))
    scored = [sorted(each.transform(df.repartition(2)).select("y", "y__output").collect()) for each in models]
    loss = model.evaluate(df)["loss"]

    expected = through_layers(arrays_of(Torch(), model.getModel()))
    for rows in scored:
        np.testing.assert_allclose([output for _, output in rows], expected, atol=1e-4)
    np.testing.assert_allclose(loss, np.mean((expected - np.sort(Y)) ** 2), rtol=1e-4)
