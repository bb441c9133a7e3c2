"""BatchFlow's further names for what a pipeline does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.index import DatasetIndex

if TYPE_CHECKING:
    from batchflow_lite.pipeline.pipeline import Pipeline


class Synonyms:
    """Each is one line of the pipeline's own vocabulary."""

    def run_now(self: Any, *args: Any, **options: Any) -> Pipeline:
        """The same as `run`."""
        return self.run(*args, **options)  # type: ignore[no-any-return]

    def run_later(self: Any, *args: Any, **options: Any) -> Pipeline:
        """The same as `run(lazy=True)`."""
        return self.run(*args, lazy=True, **options)  # type: ignore[no-any-return]

    def save_to(self: Any, dst: Any, value: Any = None) -> Pipeline:
        """The same as `update`."""
        return self.update(dst, value)  # type: ignore[no-any-return]

    def assign_variable(self: Any, name: str, value: Any) -> None:
        """The same as `set_variable`."""
        self.set_variable(name, value)

    def delete_all_variables(self: Any) -> None:
        """`delete_variable` for each."""
        for name in self._state.variables.names:
            self.delete_variable(name)

    def set_config(self: Any, config: Any, clear: bool = False) -> Pipeline:
        """Merge values into this very pipeline's config, or with `clear` replace it."""
        if clear:
            self.config.clear()
        self.config.update(config)
        return self  # type: ignore[no-any-return]

    update_config = set_config

    def create_batch(self: Any, ids: Any) -> Batch:
        """The batch of these ids, with the steps done."""
        return self.execute_for(_dataset_of(self).create_batch(ids))  # type: ignore[no-any-return]

    def show_profile_info(self: Any) -> Any:
        """The same as `profile_info`."""
        return self.profile_info

    @property
    def index(self) -> DatasetIndex:
        """The dataset's index."""
        return _dataset_of(self).index

    @property
    def indices(self) -> np.ndarray:
        """The dataset's ids."""
        return self.index.indices

    def __len__(self) -> int:
        return len(self.index)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass


def _dataset_of(pipeline: Any) -> Dataset:
    if pipeline.dataset is None:
        raise TypeError("This pipeline is a template. Bind a dataset with `dataset >> pipeline`.")
    return pipeline.dataset  # type: ignore[no-any-return]
