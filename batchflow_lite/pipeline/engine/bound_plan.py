"""A plan's steps, bound for one run, with the fusable ones routed through a queue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from batchflow_lite.data.batch import Batch
from batchflow_lite.data.batch_factory import has_own_constructor
from batchflow_lite.data.schedule import BatchIterator
from batchflow_lite.data.sources import check_paired
from batchflow_lite.expressions import Effects, Resource
from batchflow_lite.pipeline.core import BindContext, BoundStep, State, Step, bind_all, run_all
from batchflow_lite.pipeline.engine.fusion import Segment, can_read_in_bulk, find_segments
from batchflow_lite.pipeline.engine.profile import Profile
from batchflow_lite.pipeline.engine.step_queue import MAX_KEPT_BYTES, StepQueue
from batchflow_lite.pipeline.steps.combining import Rebatch, RebatchBuffer


class BoundPlan:
    """What the run loop executes."""

    def __init__(
        self,
        steps: tuple[Step, ...],
        state: State,
        context: BindContext,
        fuse: bool,
        target: str | None = None,
        profile: Profile | None = None,
    ) -> None:
        """`target` is the kind of worker that may take the leading steps."""
        self.context, self.fuses = context, fuse
        #: The steps as written.
        self.written = bind_all(steps, context)
        self.bound = [each for each in self.written if not each.is_noop]
        state.config_written |= Effects.of(each.effects for each in self.bound).names_written(Resource.CONFIG)
        if context.index is not None:
            check_paired(context.columns, context.index.root)
        self.has_own_constructor = has_own_constructor(context.batch_class)
        count = 0
        if target is not None:
            from batchflow_lite.pipeline.engine.prefetch import count_prefetchable

            count = count_prefetchable(self.bound, context, with_predictions=target == "ray")
        self.segments = [each for each in find_segments(self.bound) if fuse and each.call not in self.bound[:count]]
        fused = [segment for segment in self.segments if segment.obstacle is None]
        #: Whether `run_in_bulk` can take the place of `steps`. Workers would only slow that down.
        self.reads_in_bulk = len(fused) == 1 and not self.has_own_constructor and can_read_in_bulk(self.bound, fused[0])
        #: The steps that workers run.
        self.prefetched = self.bound[: 0 if self.reads_in_bulk else count]
        self._rebatch_buffers = [each.run for each in self.bound if isinstance(each.run, RebatchBuffer)]
        self.regroups = bool(self._rebatch_buffers)
        own = self.bound[len(self.prefetched) :]
        if profile is not None:
            for each in own:
                each.run = profile.timed(each.step, each.run)
        has_user_code = self.has_own_constructor or any(each.effects.runs_user_code for each in self.bound)
        self.queue = StepQueue(state, context.run, fused, profile, has_user_code)
        #: The steps that the caller runs for each batch.
        self.steps = self._route(own, fused) if fused else own
        self._tails = [self.steps[n + 1 :] for n, each in enumerate(self.steps) if isinstance(each.step, Rebatch)]
        self._max_bulk_batches = 1

    def regrouped(self, iterator: BatchIterator) -> tuple[Batch, list[BoundStep]] | None:
        """A batch that a `rebatch` has ready, and the steps that remain for it. No batch spans two epochs."""
        stages = list(zip(self._rebatch_buffers, self._tails, strict=True))
        for buffer, tail in reversed(stages):
            if (batch := buffer.draw()) is not None:
                return batch, tail
        for buffer, tail in stages if iterator.is_between_epochs else ():
            if (batch := buffer.draw(even_short=True)) is not None and not iterator.schedule.drop_last:
                return batch, tail
        return None

    @property
    def room(self) -> int:
        """How many batches `run_in_bulk` takes next."""
        return min(self.queue.limit, self.queue.pending[0].call.buffer.capacity, self._max_bulk_batches)

    def run_in_bulk(self, joined: Batch, sizes: Sequence[int]) -> bool:
        """Run several batches that were made as one. `False` means that none ran, and each must on its own."""
        (pending,) = self.queue.pending
        try:
            joined = run_all(self.steps[:-1], joined)
            self.queue.put(pending, joined, pending.call.read_feeds(joined), sizes)
        except Exception:  # only a batch at a time can tell whose error it is
            self.reads_in_bulk = False
            self.queue.flush()
            return False
        size = sum(getattr(each, "nbytes", 0) for each in vars(joined).values())
        self._max_bulk_batches = max(1, MAX_KEPT_BYTES * len(sizes) // size)
        self.queue.flush()
        return True

    def _route(self, own: list[BoundStep], fused: Sequence[Segment]) -> list[BoundStep]:
        entrances = {pending.call: self.queue.entrance(pending) for pending in self.queue.pending}
        followers = {follower for segment in fused for follower in segment.followers}
        steps = [
            BoundStep(each.step, entrances[each], each.effects) if each in entrances else each
            for each in own
            if each not in followers
        ]
        return [self._guard(each) if each.effects.opaque else each for each in steps]

    def _guard(self, bound: BoundStep) -> BoundStep:
        flush_if_exposed, run = self.queue.flush_if_exposed, bound.run

        def guarded(batch: Batch) -> Batch:
            flush_if_exposed()
            return run(batch)

        return replace(bound, run=guarded)
