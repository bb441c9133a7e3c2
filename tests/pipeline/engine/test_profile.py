import time

import pytest

from batchflow_lite import B, Pipeline
from tests.support import linear, table


@pytest.mark.parametrize("prefetch", [0, 2])
def test_each_step_gets_its_own_time(prefetch):
    template = (
        Pipeline().call(time.sleep, 0.02, save_to=B.nothing).init_model("dynamic", linear, "net", {"loss": "mse"})
    )
    pipeline = (table() >> template.train_model("net", B.x, B.y)).run(10, profile=True, prefetch=prefetch)
    rows = {row.step.partition("(")[0]: row for row in pipeline.profile_info.rows}
    assert rows["call"].seconds >= 0.1
    assert rows["call"].in_workers == bool(prefetch)
    assert rows["train_model"].seconds > 0
    assert sum(row.share for row in rows.values() if not row.in_workers) == pytest.approx(1)
    assert "train_model('net'" in str(pipeline.show_profile_info())
    with pytest.raises(ValueError, match="profile=True"):
        _ = pipeline.run(50).profile_info
