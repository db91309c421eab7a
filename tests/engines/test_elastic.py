"""`run_elastic` on real Horovod: `make test-horovod` and `make test-classic` run this."""

import ast
import inspect
import os
import random
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from horovod_spark_ext import run_elastic
from horovod_spark_ext.collectives.horovod_engine import why_absent
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.elastic.driver import run_with_commits
from horovod_spark_ext.launch import growth
from tests.engines import elastic_programs as programs
from tests.engines.elastic_programs import BATCH, EPOCHS, ROWS, STEPS
from tests.manual import run_page, runs
from tests.stores.sequential_fs import SequentialStore

pytestmark = pytest.mark.engine


def undisturbed_weights():
    """One process, without Horovod, on the batches that an `ElasticSampler` deals out."""
    torch.manual_seed(0)
    model, (x, y) = torch.nn.Linear(3, 1), map(torch.from_numpy, programs.rows())
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    (0 * model(x).sum()).backward()
    optimizer.step()  # Horovod's first `sync` steps on zero gradients, to make the optimizer's state.
    for epoch in range(EPOCHS):
        random.Random(epoch).shuffle(order := list(range(ROWS)))
        for batch in torch.tensor(order).split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x[batch])[:, 0], y[batch]).backward()
            optimizer.step()
    return np.concatenate([each.detach().numpy().ravel() for each in model.parameters()])


def trained_steps(folder):
    return list(map(int, (folder / "notes").read_text().split()))


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def locally(fn, folder, *args, workers=1, store=Store.create, **options):
    call, backend = partial(fn, folder, *args), LocalBackend(workers)
    return run_with_commits(call, backend, store(str(folder / "store")), workers, **options)


def test_a_function_that_loses_a_worker_goes_on_from_its_last_commit(spark, tmp_path):
    store = tmp_path / "store"
    results = run_elastic(programs.train_torch, (tmp_path,), {"deaths": [(1, 7)]}, num_proc=2, store=store)
    assert trained_steps(tmp_path) == [*range(1, 8), *range(7, STEPS + 1)]
    assert len(results) == 2
    for result in results:
        np.testing.assert_allclose(result["weights"], undisturbed_weights(), atol=1e-6, rtol=0)
        assert (result["sizes"], result["resets"], result["servers"]) == ([2] * STEPS, [6], 0)
    assert files_in(store) == []


@pytest.mark.release
def test_losses_of_rank_0_before_and_after_a_commit_end_in_the_bits_of_an_undisturbed_run(tmp_path):
    (calm := tmp_path / "calm").mkdir()
    [expected, _] = locally(programs.train_torch, calm, workers=2)
    [result, _] = locally(programs.train_torch, tmp_path, [(0, 1), (0, 3), (0, 5), (0, 9)], workers=2)
    assert trained_steps(tmp_path) == [1, 1, 2, 3, 3, 4, 5, 5, 6, 7, 8, 9, 9, 10, 11, 12]
    assert result["weights"].tobytes() == expected["weights"].tobytes()
    assert (expected["resets"], result["resets"]) == ([], [8])


@pytest.mark.release
def test_after_sigterm_no_step_is_trained_twice_and_no_reset_is_spent(tmp_path):
    arguments = [(1, 3)], signal.SIGTERM, 0.2
    [result, _] = locally(programs.train_torch, tmp_path, *arguments, workers=2, reset_limit=0)
    assert trained_steps(tmp_path) == list(range(1, STEPS + 1))
    assert len(result["resets"]) == 1
    np.testing.assert_allclose(result["weights"], undisturbed_weights(), atol=1e-6, rtol=0)


@pytest.mark.release
def test_it_shrinks_to_the_slots_that_are_left_and_grows_when_they_return(tmp_path, monkeypatch):
    class LosesASlot(LocalBackend):
        def available_slots(self):
            return 2 if (tmp_path / "death-3").exists() and len(trained_steps(tmp_path)) < 5 else 3

    monkeypatch.setattr(growth, "STEADY_SECONDS", 0.1)
    call = partial(programs.train_torch, tmp_path, [(2, 3)], pause=1.0)
    results = run_with_commits(call, LosesASlot(3), Store.create(str(tmp_path / "store")), 2, reset_limit=1)
    sizes = results[0]["sizes"]
    assert (len(results), sizes[:4], sizes[-1]) == (3, [3, 3, 2, 2], 3)
    assert trained_steps(tmp_path) == [1, 2, 3, *range(3, STEPS + 1)]
    np.testing.assert_allclose(results[0]["weights"], undisturbed_weights(), atol=1e-6, rtol=0)


@pytest.mark.release
def test_each_call_goes_on_from_its_own_commit_with_an_object_state_or_one_of_the_users(tmp_path):
    assert locally(programs.count_twice, tmp_path, workers=2) == [(5, 3)] * 2


@pytest.mark.release
@pytest.mark.parametrize("store", [Store.create, SequentialStore])
def test_a_commit_that_was_cut_short_is_passed_over(tmp_path, store):
    def tear_and_die(folder):
        while not (found := list(folder.rglob("commit.0.0.2"))) or not found[0].stat().st_size:
            pass
        found[0].with_name("commit.0.0.3").write_bytes(found[0].read_bytes()[:-1])
        programs.die(folder, "death")

    assert locally(programs.commit_and, tmp_path, tear_and_die, store=store) == [2]
    assert files_in(tmp_path / "store") == []


@pytest.mark.release
def test_a_changed_commit_is_refused_and_its_key_is_not_in_the_store(tmp_path):
    def change_and_die(folder):
        started_with = Path("/proc/self/environ").read_text().split("\0")
        [key] = [each.partition("=")[2] for each in started_with if "COMMIT_SECRET" in each]
        stored = b"".join(each.read_bytes() for each in folder.rglob("job"))
        assert stored and key.encode() not in stored and bytes.fromhex(key) not in stored
        assert key not in os.environ.values()
        [file] = folder.rglob("commit.*")
        file.write_bytes(file.read_bytes()[:-1] + b"!")
        programs.die(folder, "death")

    with pytest.raises(WorkerError, match=r"'commit\.0\.0\.2' .* does not carry this launch's signature"):
        locally(programs.commit_and, tmp_path, change_and_die)
    assert files_in(tmp_path / "store") == []


@pytest.mark.release
@pytest.mark.parametrize(("reset_limit", "launches"), [(1, 2), (None, 3)])
def test_a_worker_that_always_dies_at_one_place_is_given_up(tmp_path, reset_limit, launches):
    def die(folder):
        programs.note(folder, 0)
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(WorkerError, match=r"(?s)SIGKILL.*No retry is left \(reset_limit"):
        locally(die, tmp_path, reset_limit=reset_limit)
    assert len(trained_steps(tmp_path)) == launches


@pytest.mark.release
def test_committing_again_what_was_restored_does_not_keep_a_doomed_function_going(tmp_path):
    def train(folder):
        import horovod.torch as hvd

        @hvd.elastic.run
        def count(state):
            while len(trained_steps(folder)) < 12:
                state.commit()  # Before the step.
                programs.note(folder, state.step)
                if state.step == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                state.step += 1

        hvd.init()
        count(hvd.elastic.TorchState(step=0))

    (tmp_path / "notes").touch()
    with pytest.raises(WorkerError, match="No retry is left"):
        locally(train, tmp_path)
    assert trained_steps(tmp_path) == [0, 1, 2, 2, 2]


@pytest.mark.release
def test_a_collective_that_fails_with_no_loss_is_an_error_and_is_not_tried_again(tmp_path):
    def mismatch(folder):
        import horovod.torch as hvd

        hvd.init()
        programs.note(folder, 0)
        hvd.elastic.run(lambda state: hvd.allreduce(torch.zeros(1 + hvd.rank())))(hvd.elastic.TorchState())

    with pytest.raises(WorkerError, match="Mismatched ALLREDUCE tensor shapes"):
        locally(mismatch, tmp_path, workers=2)
    assert len(trained_steps(tmp_path)) == 2


@pytest.mark.release
def test_a_state_whose_save_cannot_be_followed_is_refused(tmp_path):
    def train(folder):
        import horovod.torch as hvd

        class Own(hvd.elastic.TorchState):
            def save(self):
                pass

        hvd.init()
        hvd.elastic.run(print)(Own())

    with pytest.raises(WorkerError, match=r"Own has a save\(\) of its own.*state_dict"):
        locally(train, tmp_path)


if why_absent("tensorflow") is None:

    @pytest.mark.release
    @pytest.mark.parametrize("kind", ["TensorFlowState", "TensorFlowKerasState"])
    def test_tensorflows_states_go_on_with_the_optimizers_variables(tmp_path, kind):
        [(began, weights), _] = locally(programs.train_tensorflow, tmp_path, kind, workers=2)
        (x, y), expected, velocity = programs.rows(), np.zeros(3), 0
        for _ in range(6):
            velocity = 0.5 * velocity + 2 * x.T @ (x @ expected - y) / ROWS
            expected -= 0.1 * velocity
        assert began == 3
        np.testing.assert_allclose(weights, expected, atol=1e-6)


def test_the_signature_is_horovods():
    import horovod

    source = Path(horovod.__file__).with_name("spark").joinpath("runner.py").read_text()
    [theirs] = [each for each in ast.parse(source).body if getattr(each, "name", "") == "run_elastic"]
    ours = inspect.signature(run_elastic).parameters.values()
    positional = [each.name for each in ours if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional == [each.arg for each in theirs.args.args]


@pytest.mark.release
@runs("recipes/preemptible", only=[1])
def test_the_manuals_program_runs(spark):
    run_page("recipes/preemptible", names := {}, only=[1])
    losses = names["losses"]
    assert len(losses) == 2 and max(losses) < 0.01
