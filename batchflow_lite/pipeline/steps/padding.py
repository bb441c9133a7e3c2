"""The step `pad_sequences`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from batchflow_lite.data.batch import Batch, set_component
from batchflow_lite.data.schedule import read_count
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import Effects, Resource
from batchflow_lite.expressions.tree import describe_arguments
from batchflow_lite.pipeline.core import BindContext, BoundStep, Step
from batchflow_lite.pipeline.steps.column_readers import Names, read_column
from batchflow_lite.text.padding import pad_sequences


@dataclass(frozen=True, eq=False, repr=False)
class PadSequences(Step):
    sources: Names
    destinations: Names
    #: Where each source's mask goes, if anywhere.
    masks: Names
    options: dict[str, Any]

    def bind(self, context: BindContext) -> BoundStep:
        options = context.state.evaluate_constant(self.options, "An option of pad_sequences")
        check_names("side", [options["padding"], options["truncating"]], ("pre", "post"))
        minlen, maxlen = read_count(options, "minlen", least=1) or 1, read_count(options, "maxlen", least=1)
        links = []
        for number, (source, destination) in enumerate(zip(self.sources, self.destinations, strict=True)):
            tokenizer = context.tokenizers.get(source)
            pad_id = 0 if tokenizer is None else tokenizer.pad_id
            value = pad_id if options["value"] is None else options["value"]
            if value is None and not self.masks:
                raise ValueError(
                    f"The tokenizer of {source!r} has no padding token, so a model could not tell padding from text. "
                    "Store a mask for the model with mask=, or give the id to pad with as value=."
                )
            own = options | {"minlen": minlen, "maxlen": maxlen, "value": value or 0}
            if tokenizer is not None and maxlen is not None:
                opening, closing = tokenizer.special_ids()
                if maxlen <= (count := len(opening) + len(closing)):
                    raise ValueError(f"maxlen={maxlen} leaves no room for text beside the {count} special tokens.")
                own["keep"] = closing if options["truncating"] == "post" else opening
            links.append((source, (destination, *self.masks[number : number + 1]), own))
            context.lineage[destination] = context.origins_of([source])
            context.time_axes.update(dict.fromkeys(links[-1][1], True))

        def run(batch: Batch) -> Batch:
            for source, names, own in links:
                for name, values in zip(names, pad_sequences(read_column(batch, source), source, **own), strict=False):
                    set_component(batch, name, values)
            return batch

        written = {(Resource.BATCH, name) for name in (*self.destinations, *self.masks)}
        effects = Effects({(Resource.BATCH, name) for name in self.sources}, written)
        return BoundStep(self, run, effects, can_wait=True, rowwise=maxlen is not None and maxlen <= minlen)

    def can_prefetch(self, batch_class: type[Batch]) -> bool:
        return True

    def __repr__(self) -> str:
        named = {name: value for name, value in self.options.items() if value is not None}
        named |= {"mask": list(self.masks)} if self.masks else {}
        named |= {} if self.sources == self.destinations else {"dst": list(self.destinations)}
        return f"pad_sequences({describe_arguments((list(self.sources),), named)})"
