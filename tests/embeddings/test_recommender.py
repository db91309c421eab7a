"""The recommender example."""

import numpy as np
import pandas as pd
import pytest

from tests.manual import script

pytestmark = pytest.mark.release


def made_up_ratings():
    """Half of the users like the items "a" to "e", and half the other five."""
    user, item = np.divmod(np.arange(6000), 10)
    return pd.DataFrame(
        {
            "user": [f"user {each}" for each in user],
            "item": np.array(list("abcdefghij"))[item],
            "rating": np.where(user % 2 == item // 5, 5.0, 1.0),
            "time": np.random.default_rng(0).permutation(6000),
        }
    )


def test_the_example_beats_the_mean_rating_on_movielens(spark, capfd):
    ours, baseline = script("examples/recommender.py")["main"](spark)
    assert baseline == pytest.approx(1.064, abs=1e-3) and ours < 0.91
    assert "Shawshank Redemption, The (1994)" in capfd.readouterr().out


def test_the_example_takes_a_file(spark, tmp_path):
    made_up_ratings().to_csv(tmp_path / "ratings.csv", index=False)
    ours, baseline = script("examples/recommender.py")["main"](spark, str(tmp_path / "ratings.csv"))
    assert ours < baseline / 2


def test_a_history_has_the_earlier_likes_and_no_held_out_one(spark):
    rows = script("examples/recommender.py")["with_history"](spark.createDataFrame(made_up_ratings()))
    for _, own in rows.toPandas().sort_values("time").groupby("user"):
        assert own.held_out.tolist() == [False] * 8 + [True] * 2
        for row in own.itertuples():
            known = own[(own.time < row.time) & ~own.held_out & (own.rating >= 4)]
            assert list(row.history) == known.item.tolist()[::-1]
