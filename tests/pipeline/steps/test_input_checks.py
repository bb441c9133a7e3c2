import numpy as np
import pandas as pd
import pytest

from batchflow_lite import B, Dataset, F


class Plain:
    def train(self, inputs):
        pass

    def predict(self, inputs, bounds):
        return 0


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        list,
        pd.DataFrame,
        lambda x: pd.DataFrame(x).assign(text="a"),
        lambda x: pd.Series(x[:, 1]),
        lambda x: [x, x],
        lambda x: {"a": [{"b": each} for each in x[:, 1]]},
    ],
)
def test_a_nan_in_any_container_never_reaches_a_plain_model(form):
    x = np.ones((6, 3))
    x[4, 1] = np.nan
    pipeline = Dataset.from_arrays(x=x).p.init_model("net", Plain)
    pipeline = pipeline.predict_model("net", F(form)(B.x), bounds=[0, np.inf])
    with pytest.raises(ValueError, match="id 4 cannot be predicted"):
        pipeline.run(3)
