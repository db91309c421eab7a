"""The faults that `make test` plays. `make chaos` plays them all."""

import pytest

from tests.chaos.faults import BY_NAME
from tests.chaos.play import Player


@pytest.fixture(scope="module")
def player(tmp_path_factory):
    return Player(tmp_path_factory.mktemp("chaos"), seed=0)


@pytest.mark.parametrize("name", ["worker", "checkpoint", "lightning-worker"])
@pytest.mark.release_except("worker", "checkpoint")
def test_a_fit_that_loses_a_worker_ends_with_the_undisturbed_weights_and_leaves_nothing(player, name):
    assert player.play(BY_NAME[name]) == (None, 1)


@pytest.mark.release
def test_lightning_spends_no_retry_on_sigterm(player):
    assert player.play(BY_NAME["lightning-sigterm"]) == (None, 0)
