"""The examples and the manual's code, run as they are written."""

import re
import runpy

import numpy as np
import pytest

from tests.conftest import ROOT
from tests.contract.frameworks import FRAMEWORKS, numpy_sgd


def script(path):
    # Under a name that cannot be imported, so that its classes travel to workers as a script's do.
    return runpy.run_path(str(ROOT / path))


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_demo_reads_digits_that_it_was_given_sorted_by_label(spark, capfd):
    assert script("examples/digits.py")["main"](spark) >= 0.95
    printed = capfd.readouterr().out
    kept, trained = map(int, re.search(r"Kept epoch (\d+) of (\d+)", printed).groups())
    assert trained == kept + 5 < 40, "early stopping ends the fit five epochs after the best"
    assert len(re.findall(r"Epoch \d+/40 .*val_accuracy=", printed)) == trained


def test_the_flights_example_beats_predicting_the_mean(spark, tmp_path, capfd):
    ours, baseline = script("examples/flights.py")["main"](spark, str(tmp_path), epochs=1)
    assert ours < baseline / 2
    assert "336,776 flights" in capfd.readouterr().out


def test_the_readme_example_learns_its_function(spark):
    names = {"__name__": "readme"}
    exec(blocks("README.md")[0], names)
    errors = [row.y - row.y__output for row in names["model"].transform(names["df"]).collect()]
    assert np.abs(errors).mean() < 0.1


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.name)
def test_the_manuals_loader_and_data_module_feed_training(framework, regression):
    loader, *modules = blocks("docs/custom-loading.md")
    [module] = [
        each
        for each in modules
        if each.startswith(f"# {framework.estimator_class().__module__.split('.')[1]}")
    ]
    in_order = np.arange(24).reshape(6, 4).tolist()
    expected = numpy_sgd(in_order, np.clip(regression.x, -1, 1), regression.y)
    for code in (loader, module):
        estimator = framework.estimator(shuffle=False)
        exec(code, {"__name__": "manual", "estimator": estimator})
        model = estimator.fit_on_parquet(**regression.paths)
        np.testing.assert_allclose(framework.weights(model.getModel()), expected, atol=1e-6)


def test_the_parameter_reference_is_current():
    assert (ROOT / "docs/parameters.md").read_text(encoding="utf-8") == script("docs/make_parameters.py")[
        "page"
    ]() + "\n"


def test_every_link_in_the_manual_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
