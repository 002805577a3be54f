"""`job.epochs` and `job.steps`: counting, and finding the way back to where a snapshot was taken."""

import dis
import inspect
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

from perdure import faults
from perdure.engine.accumulation.feed import AccumulatingFeed
from perdure.engine.boundaries import Boundaries
from perdure.engine.caps import Caps
from perdure.engine.feeds import Feed, length_of
from perdure.engine.logs.logbook import Logbook
from perdure.engine.position import Loop
from perdure.engine.reporter import Reporter
from perdure.engine.schedule import Boundary
from perdure.engine.tracked import Tracked
from perdure.errors import UsageError
from perdure.probe import probe

FeedMaker = Callable[[Any], Feed]


class Loops:
    def __init__(self, tracked: Tracked, boundaries: Boundaries, reporter: Reporter, logbook: Logbook) -> None:
        self._tracked = tracked
        self._position = position = tracked.position
        self._boundaries = boundaries
        self._reporter = reporter
        self._logbook = logbook
        self._numbers = boundaries.inspector.numbers
        self._probe = probe.current()
        self._probe.follow_a_job()
        self.current = position.loops[position.loop] if position.loop is not None else Loop()
        self.feed: Feed | None = None  # while the body of a step runs
        self.batch_asked_for = 0.0
        self._batch: Any = None
        self._caps: Caps | None = None  # while `epochs` runs
        self._entered: set[str] = set()
        self._passes_entered: set[str] = set()
        self.cut_short = False  # the epoch, by `job.stop` or a total of steps
        self._last_pass: Callable[[], Generator[Any, None, bool] | None] = lambda: None

    @property
    def samples(self) -> int:
        """How many this rank is training on just now: none in padding, and one for want of a batch."""
        return self.feed.samples(self._batch) if self.feed else 1

    def epochs(self, caps: Caps, name: str) -> Iterator[int]:
        if self._caps:
            raise UsageError("job.epochs cannot be nested; for training in stages put named loops one after another")
        if not self._enter(name):
            return
        loop = self.current
        mid_epoch = self._resumes_in_a_pass() and (caps.epochs is None or loop.epoch < caps.epochs)
        if not mid_epoch and not self._has_work(caps.allow_an_epoch(loop)):
            self._tracked.arrive()
            return
        mid_epoch |= self._tracked.replaying and loop.open_pass is not None  # a total that cut it has been raised
        self._caps = caps
        yield from self._run(name, self._each_epoch(caps, mid_epoch))

    def steps(self, loader: Any, make_feed: FeedMaker, total: int | None, name: str) -> Iterator[Any]:
        if self.feed:
            raise UsageError("job.steps cannot be nested; inside a step, loop over the other loader directly")
        make_feed(loader)  # refuses what is no loader, even where nothing is left to do
        if self._caps:
            if total is not None:
                raise UsageError("job.steps(total=...) crosses epochs by itself; use it without job.epochs")
            batches = self._pass(loader, make_feed, name, self._caps)
            self._last_pass = weakref.ref(batches)
            yield from batches
        elif self._enter(name):
            if self._resumes_in_a_pass() or self._has_work(self._steps_left(total)):
                yield from self._run(name, self._each_step(loader, make_feed, total, name))
            else:
                self._tracked.arrive()

    def _enter(self, name: str) -> bool:
        """Begin an outermost loop. False if it is one that a resumed script has only to pass."""
        position = self._position
        if name in self._entered:
            raise UsageError(
                f"the loop {name!r} has run before, so it could not resume: use `for epoch in job.epochs(n)` "
                "in place of your own range of epochs, or give each stage its own name="
            )
        self._entered.add(name)
        if self._tracked.replaying and name != position.loop:
            if name in position.loops:
                self.current = position.loops[name]
                self._tracked.mark_rngs(f"after {name}")
                return False
            if not position.loop_ended:
                raise UsageError(f"the run was saved in the loop {position.loop!r}, but the script begins {name!r}")
            self._tracked.arrive()
        self.current = position.loops.setdefault(name, Loop())
        return True

    def _resumes_in_a_pass(self) -> bool:
        """Then the rest of the epoch has yet to run, even if no step is left or the job was told to stop."""
        return self._tracked.replaying and self.current.open_pass is not None and not self._position.loop_ended

    def _has_work(self, more: bool) -> bool:
        return more and not self.current.broken and not self._position.stopped

    def _steps_left(self, total: int | None) -> bool:
        return self.current.epoch < 1 if total is None else self.current.steps < total

    def _run(self, name: str, items: Iterator[Any]) -> Iterator[Any]:
        """An outermost loop that has work to do. However it ends, short of an error, its state is made durable."""
        position = self._position
        position.loop, position.loop_ended = name, False
        self._tracked.at_rest = False
        self._passes_entered.clear()
        self.cut_short = False
        self._tracked.wrappers.settle()
        self._boundaries.signals.catch()
        try:
            yield from items
        except GeneratorExit:
            self.current.broken = position.loop_ended = True
            self._tracked.mark_rngs(f"after {name}")
            if _left_by_break() and not self._tracked.replaying:
                self._cross(Boundary.END, may_exit=False)  # Python would swallow SystemExit here
            raise
        else:
            position.loop_ended = True
            self._tracked.mark_rngs(f"after {name}")
            self._cross(Boundary.END)
        finally:
            self._caps = None
            self._boundaries.signals.release()
            self._reporter.loop_ended(name)

    def _each_epoch(self, caps: Caps, mid_epoch: bool) -> Iterator[int]:
        loop = self.current
        if not mid_epoch:
            self._tracked.arrive()
        while True:
            self._tracked.mark_rngs("epoch")
            yield loop.epoch
            if abandoned := self._last_pass():  # left by `break`, but kept alive by a wrapper that the script holds
                abandoned.close()
            if self._tracked.replaying:
                raise UsageError(f"the run was saved in job.steps(name={loop.open_pass!r}), which the script skipped")
            if self.cut_short:
                return
            if caps.epochs is None and not any(loop.passes.values()):
                raise UsageError(f"epoch {loop.epoch} had no step, so the loop would never end")
            self._next_epoch()
            if self._has_work(caps.allow_an_epoch(loop)):
                self._cross(Boundary.EPOCH)
            if not self._has_work(caps.allow_an_epoch(loop)):
                return

    def _each_step(self, loader: Any, make_feed: FeedMaker, total: int | None, name: str) -> Iterator[Any]:
        loop = self.current
        if loop.open_pass is None:
            self._tracked.arrive()
        while self._tracked.replaying or self._has_work(self._steps_left(total)):
            if not (yield from self._pass(loader, make_feed, name, Caps(1 if total is None else None, total))):
                return
            if total is not None and not loop.passes[name]:
                raise UsageError(f"the loader gave no batch in epoch {loop.epoch}, so {total:,} steps never come")
            self._next_epoch()
            if self._has_work(self._steps_left(total)):
                self._cross(Boundary.EPOCH)

    def _next_epoch(self) -> None:
        faults.point("after epoch", self._position.step)
        self.current.epoch += 1
        self.current.passes, self.current.open_pass = {}, None
        self._passes_entered.clear()

    def _pass(self, loader: Any, make_feed: FeedMaker, name: str, caps: Caps) -> Generator[Any, None, bool]:
        """One epoch of one loader. Returns whether the loader came to its end."""
        loop, position, tracked = self.current, self._position, self._tracked
        if name in self._passes_entered:
            raise UsageError(f"job.steps({name=}) has already run in this epoch; give each its own name=")
        self._passes_entered.add(name)
        if name != loop.open_pass and (tracked.replaying or position.stopped or self.cut_short):
            return False
        key, feed, length = f"{position.loop}/{name}", make_feed(loader), length_of(loader)
        loop.open_pass = name
        if not loop.passes.setdefault(name, 0):
            tracked.arrive()
            self._cross(Boundary.ENTRY)
        left = caps.steps_left(loop, length)
        self._reporter.pass_began(key, feed, None if left is None else position.step + left)
        batches = feed.open(loop.epoch, loop.passes[name], tracked.take_saved_feed(key))
        tracked.use_feed(key, feed)
        tracked.arrive()

        with self._probe.stepping():
            while not position.stopped and caps.allow_a_step(loop, name):
                self.batch_asked_for = time.perf_counter()
                try:
                    batch = next(batches)
                except StopIteration:
                    return True
                yield from self._step(feed, batch, name)
                last = loop.passes[name] == length or not caps.allow_a_step(loop, name)
                self._cross(Boundary.STEP, epoch_ending=self._caps is not None and last)
        self.cut_short = (position.stopped or caps.cut(loop)) and loop.passes[name] != length
        return loop.passes[name] == length

    def _step(self, feed: Feed, batch: Any, name: str) -> Iterator[Any]:
        step, loop, gradients = self._position.step, self.current, self._tracked.gradients
        gradients.begin_step()
        self._numbers.begin_step(step, partial(_describe_batch, feed, loop.epoch, loop.passes[name]))
        if tracer := self._boundaries.tracer:
            tracer.see_batch(feed.contents() if isinstance(feed, AccumulatingFeed) else batch)
        faults.point("before step", step)
        self.feed, self._batch = feed, batch
        try:
            if not self._numbers.skips(step):
                yield batch
        except GeneratorExit:
            if gradients.optimizer_stepped:
                self._count_step(name)
            raise
        finally:
            self.feed = self._batch = None
        if isinstance(feed, AccumulatingFeed):
            feed.end_step()
        faults.point("after step", step)
        self._count_step(name)

    def _count_step(self, name: str) -> None:
        self._probe.step_ended()
        self._position.step += 1
        self.current.steps += 1
        self.current.passes[name] += 1

    def _cross(self, boundary: Boundary, *, may_exit: bool = True, epoch_ending: bool = False) -> None:
        agreed = self._boundaries.meet(boundary, may_exit=may_exit, epoch_ending=epoch_ending)
        self._reporter.progressed(self._position.step, self.current, self._logbook.settle() if agreed.logged else {})
        self._boundaries.cross(boundary, agreed)


def _describe_batch(feed: Feed, epoch: int, number: int) -> str:
    ids = feed.sample_ids(number)
    return f"batch {number:,} of epoch {epoch:,}" + (ids and f", with the samples {ids}")


def _left_by_break() -> bool:
    """Whether the generator now being closed was dropped by `break` or `return`, and not by an exception.

    Python closes it alike in both cases, yet after an exception the state may be half of a step. Only the
    consumer's current instruction tells: `break` pops the iterator, which cannot raise.
    """
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:  # ours, and wrappers such as tqdm
        frame = frame.f_back
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
