"""A plan's steps, bound for one run, with the fusable ones routed through a queue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from batchflow_lite.data.batch import Batch
from batchflow_lite.data.making import has_own_constructor
from batchflow_lite.data.schedule import Walk
from batchflow_lite.data.sources import check_paired
from batchflow_lite.pipeline.combining import Rebatch, Reservoir
from batchflow_lite.pipeline.fusion import Segment, find_segments, takes_whole_windows
from batchflow_lite.pipeline.leading import count_leading
from batchflow_lite.pipeline.plan import Bound, Setting, Step
from batchflow_lite.pipeline.profile import Profile
from batchflow_lite.pipeline.queue import MAX_KEPT_BYTES, Queue
from batchflow_lite.pipeline.steps import bind_all, run_all


class Program:
    """What the run loop executes."""

    def __init__(
        self,
        steps: tuple[Step, ...],
        setting: Setting,
        fuse: bool,
        target: str | None = None,
        profile: Profile | None = None,
    ) -> None:
        """`target` is the kind of worker that may take the leading steps."""
        self.setting, self.fuses = setting, fuse
        #: The steps as written.
        self.written = bind_all(steps, setting)
        self.bound = [each for each in self.written if not each.is_idle]
        setting.state.config_written |= {
            name for each in self.bound for kind, name in each.effects.writes if kind == "C"
        }
        if setting.index is not None:
            check_paired(setting.columns, setting.index.root)
        self.constructs_batches = has_own_constructor(setting.batch_class)
        count = 0 if target is None else count_leading(self.bound, setting, with_predictions=target == "ray")
        self.segments = [each for each in find_segments(self.bound) if fuse and each.call not in self.bound[:count]]
        fused = [segment for segment in self.segments if segment.obstacle is None]
        #: Whether `run_joined` can take the place of `steps`. Workers would only slow that down.
        self.joins = len(fused) == 1 and not self.constructs_batches and takes_whole_windows(self.bound, fused[0])
        #: The steps that workers run.
        self.ahead = self.bound[: 0 if self.joins else count]
        self._reservoirs = [each.run for each in self.bound if isinstance(each.run, Reservoir)]
        self.regroups = bool(self._reservoirs)
        own = self.bound[len(self.ahead) :]
        if profile is not None:
            for each in own:
                each.run = profile.timed(each.step, each.run)
        has_user_code = self.constructs_batches or any(each.effects.runs_user_code for each in self.bound)
        self.queue = Queue(setting.state, setting.run, fused, profile, has_user_code)
        #: The steps that the caller runs for each batch.
        self.steps = self._route(own, fused) if fused else own
        self._tails = [self.steps[n + 1 :] for n, each in enumerate(self.steps) if isinstance(each.step, Rebatch)]
        self._most_joined = 1

    def regrouped(self, walk: Walk) -> tuple[Batch, list[Bound]] | None:
        """A batch that a `rebatch` has ready, and the steps that remain for it. No batch spans two epochs."""
        stages = list(zip(self._reservoirs, self._tails, strict=True))
        for reservoir, tail in reversed(stages):
            if (batch := reservoir.draw()) is not None:
                return batch, tail
        for reservoir, tail in stages if walk.is_between_epochs else ():
            if (batch := reservoir.draw(even_short=True)) is not None and not walk.schedule.drop_last:
                return batch, tail
        return None

    @property
    def room(self) -> int:
        """How many batches `run_joined` takes next."""
        return min(self.queue.limit, self.queue.pending[0].call.buffer.capacity, self._most_joined)

    def run_joined(self, joined: Batch, sizes: Sequence[int]) -> bool:
        """Run several batches that were made as one. `False` means that none ran, and each must on its own."""
        (pending,) = self.queue.pending
        try:
            joined = run_all(self.steps[:-1], joined)
            self.queue.put(pending, joined, pending.call.read_feeds(joined), sizes)
        except Exception:  # only a batch at a time can tell whose error it is
            self.joins = False
            self.queue.flush()
            return False
        size = sum(getattr(each, "nbytes", 0) for each in vars(joined).values())
        self._most_joined = max(1, MAX_KEPT_BYTES * len(sizes) // size)
        self.queue.flush()
        return True

    def _route(self, own: list[Bound], fused: Sequence[Segment]) -> list[Bound]:
        entrances = {pending.call: self.queue.entrance(pending) for pending in self.queue.pending}
        followers = {follower for segment in fused for follower in segment.followers}
        steps = [
            Bound(each.step, entrances[each], each.effects) if each in entrances else each
            for each in own
            if each not in followers
        ]
        return [self._guard(each) if each.effects.opaque else each for each in steps]

    def _guard(self, bound: Bound) -> Bound:
        flush_if_exposed, run = self.queue.flush_if_exposed, bound.run

        def guarded(batch: Batch) -> Batch:
            flush_if_exposed()
            return run(batch)

        return replace(bound, run=guarded)
