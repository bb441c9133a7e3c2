"""`dump`: writing batches to a table, or to image files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from batchflow_lite.data.batch import Batch
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import Effects, Resource
from batchflow_lite.expressions.tree import describe
from batchflow_lite.pipeline.core import BindContext, BoundStep, Step
from batchflow_lite.pipeline.steps.column_readers import Names, read_column
from batchflow_lite.tables.options import format_of


@dataclass(frozen=True, eq=False, repr=False)
class Dump(Step):
    path: Any
    fmt: str | None
    components: Names | None
    options: dict[str, Any]

    def bind(self, context: BindContext) -> BoundStep:
        return self._bind_images(context) if self.fmt == "image" else self._bind_table(context)

    def _bind_images(self, context: BindContext) -> BoundStep:
        binder = context.binder()
        call = binder.caller((self.path, self.fmt, self.components or "images"), self.options)
        binder.effects.reads.add((Resource.BATCH, None))

        def run(batch: Any) -> Batch:
            if not hasattr(batch, "dump"):
                raise TypeError("To write images, make the dataset with batch_class=ImagesBatch.")
            return call(batch.dump, batch)  # type: ignore[no-any-return]

        return BoundStep(self, run, binder.effects)

    def _bind_table(self, context: BindContext) -> BoundStep:
        from batchflow_lite.tables.writing import Write, writing

        check_names("argument of dump", self.options, ["dst", "fmt", "components"])
        path = context.binder().evaluate_constant(self.path, "The path of `dump`")
        fmt = format_of(path, self.fmt)
        if context.files is None:
            raise TypeError("`dump` writes one file for a whole run, so it needs a run with an end and no checkpoint.")
        files = context.files
        opened: list[Write] = []

        def run(batch: Batch) -> Batch:
            columns = {name: read_column(batch, name) for name in self.components or batch.components}
            if not opened:
                opened.append(files.enter_context(writing(path, fmt)))
            opened[0](columns)
            return batch

        reads = {(Resource.BATCH, name) for name in self.components or (None,)}
        return BoundStep(self, run, Effects(reads), can_wait=self.components is not None)

    def __repr__(self) -> str:
        return f"dump({describe(self.path)})"
