"""The examples, run as they are written. test_flights.py and tests/keras_api run further ones."""

import ast
import re

import nbclient
import nbformat
import pytest

from tests.conftest import ROOT
from tests.manual import script


@pytest.mark.release
def test_the_demo_reads_digits_that_it_was_given_sorted_by_label(spark, capfd):
    assert script("examples/digits.py")["main"](spark) >= 0.95
    printed = capfd.readouterr().out
    kept, trained = map(int, re.search(r"Kept epoch (\d+) of (\d+)", printed).groups())
    assert trained == kept + 5 < 40, "early stopping ends the fit five epochs after the best"
    assert len(re.findall(r"Epoch \d+/40 .*val_accuracy=", printed)) == trained


@pytest.mark.release
def test_the_gan_of_a_users_own_loop_learns_its_ring(spark, capfd):
    assert script("examples/own_loop.py")["main"](spark) < 0.3, "the ring's centre is 1 away"
    assert len(re.findall(r"Epoch \d+/10 .*critic_loss=.*val_distance=", capfd.readouterr().out)) == 10


@pytest.mark.release
def test_augmentation_prepares_a_network_for_moved_digits(spark):
    plain, augmented = script("examples/augmented_images.py")["main"](spark)
    assert augmented > max(0.85, plain + 0.15)


@pytest.mark.release
def test_the_notebook_shows_a_bar_and_one_picture_and_its_two_accuracies_agree(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("figure = model.plot_history()"))
    nbclient.NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    *_, fit, plot, evaluate, transform, assigned = outputs

    def text(outputs):
        return "".join(each.get("text", "") for each in outputs if each.get("name") == "stdout")

    assert re.search(r"\rEpoch \d+/15 \|.*\| \d+/\d+ steps", text(fit))
    assert len(re.findall(r"Epoch \d+/15 [^\r\n]*val_loss=[^\r\n]*\n", text(fit))) == 15
    assert [sum("image/png" in each.get("data", ()) for each in cell) for cell in (plot, assigned)] == [1, 1]
    [scores] = (ast.literal_eval(each.data["text/plain"]) for each in evaluate if "data" in each)
    counts = re.findall(r"\| +(\d)\| +(\d)\| +(\d+)\|", text(transform))
    right = sum(int(count) for label, guess, count in counts if label == guess)
    accuracy = right / sum(int(count) for *_, count in counts)
    assert accuracy > 0.9 and abs(scores["accuracy"] - accuracy) < 1e-6


@pytest.mark.release
@pytest.mark.parametrize("example", ["history", "ranking"])
def test_an_example_on_uneven_arrays_beats_its_baseline(spark, example):
    ours, baseline = script(f"examples/{example}.py")["main"](spark)
    assert ours > max(baseline + 0.1, 0.8)
