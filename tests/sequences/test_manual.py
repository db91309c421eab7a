"""The manual's page on uneven arrays."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.launch.jobs import InDriver
from tests.manual import run_page, runs


@runs("sequences")
def test_the_page_pools_over_the_last_real_tokens(tmp_path, store):
    run_page("sequences", names := {})
    assert names["rows"].tolist() == [[14, 0], [2, 6]]
    assert names["mask"].tolist() == [[True, False], [True, True]]
    tokens = [[0, 1], [2], list(range(70)), [3, 0, 0]]
    pq.write_table(
        table := pa.table({"tokens": tokens, "y": [0.0, 1.0, 2.0, 3.0]}), tmp_path / "rows.parquet"
    )
    estimator = names["estimator"].setParams(backend=InDriver(), store=store, verbose=0)
    model = estimator.fit_on_parquet(train_path=tmp_path / "rows.parquet")
    values = model.getModel().table.weight.detach().numpy()
    expected = [values[row[-64:]].mean() for row in tokens]
    np.testing.assert_allclose(model.predict(table)["y__output"], expected, atol=1e-6)
