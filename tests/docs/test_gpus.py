"""The page on GPUs, whose program falls back to the CPU."""

import pytest

from tests.docs.conftest import assert_has_learnt
from tests.manual import run_page, runs


@pytest.mark.release
@runs("concepts/gpus")
def test_gpus(names, regression):
    run_page("concepts/gpus", names, [("num_proc=8", "num_proc=2")])
    assert_has_learnt(names["model"], regression)
    assert names["scored"].where("y__output is not null").count() == 24
