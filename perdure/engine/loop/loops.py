"""`job.epochs` and `job.steps`: counting steps and epochs, and taking a resumed script back to where it was saved.

An *outermost loop* is a `job.epochs`, or a `job.steps` that is not inside one. A *pass* is one run through one loader
in one epoch. A resumed script *replays*: it runs from its top, and its loops skip what is done, until it reaches the
place of the snapshot. There `Tracked.arrive` restores the state.

For the path of an ordinary step, read `_pass`, `_step` and `_at_boundary`.
"""

import enum
import logging
import os
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

from perdure import faults
from perdure.engine.accumulation.feed import AccumulatingFeed
from perdure.engine.data import fresh_state, persistent_workers, reused_loaders
from perdure.engine.data.epoch_start import EpochStart
from perdure.engine.data.feeds import Feed, length_of
from perdure.engine.data.side_loaders import SideLoaders
from perdure.engine.logs.metric_buffer import MetricBuffer
from perdure.engine.loop.boundaries import Boundaries
from perdure.engine.loop.exits import Exit, ExitWatch, LoopIterator, OpenLoop
from perdure.engine.loop.limits import LoopLimits
from perdure.engine.loop.position import Loop
from perdure.engine.loop.progress import Reporter
from perdure.engine.loop.schedule import Boundary
from perdure.engine.loop.step_numbers import ENDLESS, NumberFeed
from perdure.engine.loop.survivor import Survivor
from perdure.engine.tracking import unsupported
from perdure.engine.tracking.tracked import Tracked
from perdure.errors import UsageError, ignoring
from perdure.probe import probe

_log = logging.getLogger(__name__)

FeedMaker = Callable[[Any], Feed]


_NESTED_STEPS = "job.steps cannot be nested; inside a step, loop over the other loader directly"
_NESTED_EPOCHS = "job.epochs cannot be nested; for training in stages put named loops one after another"


class _WayOut(enum.Enum):
    """How the script left an outermost loop before its end."""

    BREAK = enum.auto()  # or `return`, or a wrapper such as `zip`: the loop is finished, and is saved
    EXIT = enum.auto()  # `sys.exit(0)` inside it: the state is saved, and a rerun continues the loop
    ERROR = enum.auto()  # an exception: nothing is saved


class Loops:
    """Runs all of a job's loops on one rank."""

    def __init__(
        self,
        tracked: Tracked,
        boundaries: Boundaries,
        reporter: Reporter,
        metric_buffer: MetricBuffer,
        survivor: Survivor,
    ) -> None:
        self._survivor = survivor
        self._tracked = tracked
        self._position = tracked.position
        self.boundaries = boundaries
        self._reporter = reporter
        self._metric_buffer = metric_buffer
        self.reductions = metric_buffer.reductions
        self._probe = probe.current()
        self._probe.use_job()
        self.current = Loop()
        self.feed: Feed | None = None  # while the body of a step runs
        self.batch_asked_for = 0.0  # when, by `time.perf_counter`
        self._batch: Any = None
        self._limits: LoopLimits | None = None  # while `epochs` runs
        self._entered: set[str] = set()  # the outermost loops that this process has begun
        self._passes_entered: set[str] = set()  # in this epoch
        self.cut_short = False  # whether `job.stop` or a total of steps ended this epoch early
        self.failure: Exception | None = None  # from ending a loop in a finalizer, where Python swallows errors
        self._outermost: OpenLoop | None = None
        self._last_pass: OpenLoop | None = None  # of this epoch
        self._exits = ExitWatch()
        self._way_out = _WayOut.ERROR
        self._first_step = 0  # the step at which this process began the newest pass
        self._resumed_in: OpenLoop | None = None  # the loop that this process resumed partway through
        self._exit = Exit({}, clean=False)
        self._dropped_step: Feed | None = None  # the feed of a step that was left before the optimizer stepped
        self._starts: dict[str, EpochStart] = {}
        self._side_loaders = SideLoaders()
        self._owner = os.getpid()
        self._script_reviewed = False
        tracked.add_record("persistent_workers", persistent_workers.any_running)
        tracked.add_record("side_loaders", self._side_loaders.state)

    def begin_generation(self) -> None:
        """Take up the position of the state to resume from. A survivor is inside that loop already."""
        tracked, position = self._tracked, self._position
        if position.loop is not None:
            self.current = position.loops[position.loop]
        self._first_step = position.step
        self._resumed_at = position.step if tracked.replaying and not position.loop_ended else None
        if self._outermost and position.loop is not None:
            self._passes_entered.clear()
            self.cut_short = False
            self._side_loaders.stop_all()
            fresh_state.stop_readers()
            self._restore_loaders(position.loop)

    @property
    def samples(self) -> int:
        """The number of samples that this rank is training on now: 0 for padding, and 1 outside a step."""
        return self.feed.samples(self._batch) if self.feed else 1

    @property
    def in_epochs(self) -> bool:
        """Whether the script is inside the body of a `job.epochs` loop."""
        return bool(self._limits and self._outermost and self._outermost.caller.is_in_body() is not False)

    def step_under_way(self) -> int:
        """Return what the step count will be at the next boundary."""
        return self._position.step + (self.feed is not None)

    def epochs(self, limits: LoopLimits, name: str) -> Iterator[int]:
        return LoopIterator(partial(self._epochs, limits, name), self._on_close)

    def steps(self, loader: Any, make_feed: FeedMaker, total: int | None, name: str) -> Iterator[Any]:
        return LoopIterator(partial(self._steps, loader, make_feed, total, name), self._on_close)

    def close(self) -> None:
        """At exit, end a loop whose iterator the script still holds. Collective if there is one."""
        if not (outermost := self._outermost) or os.getpid() != self._owner:
            return
        if outermost.is_open:
            with ignoring(Exception):  # `_leave` keeps it in `failure`
                self._leave(outermost, self._after_raising() if self._exits.script_raised() else _WayOut.BREAK)
        if not self._tracked.at_rest:
            self._reporter.names_dropped(sorted(self.boundaries.requested_names))
            self.boundaries.requested_names.clear()

    def _epochs(self, limits: LoopLimits, name: str, handle: OpenLoop) -> Generator[int]:
        self._close_earlier(_NESTED_EPOCHS if self._limits else _NESTED_STEPS, outermost=True)
        self._tracked.await_state()
        if not self._enter(name):
            return
        loop = self.current
        mid_epoch = self._resumes_in_a_pass() and (limits.epochs is None or loop.epoch < limits.epochs)
        if not mid_epoch and not self._has_work(limits.allow_an_epoch(loop)):
            _log.debug("the loop %r has nothing left to do", name)
            self._tracked.arrive()
            return
        self._limits = limits
        yield from self._run(name, handle, partial(self._each_epoch, limits))

    def _steps(
        self, loader: Any, make_feed: FeedMaker, total: int | None, name: str, handle: OpenLoop
    ) -> Generator[Any]:
        feed = make_feed(loader)  # now, to refuse an invalid loader even if the loop has nothing left to do
        self._close_earlier(_NESTED_STEPS, outermost=not self.in_epochs)
        self._survivor.await_state()
        if self._limits:
            if loader is ENDLESS:
                loader = ENDLESS[:total]
            elif total is not None:
                raise UsageError("job.steps(total=...) crosses epochs by itself; use it without job.epochs")
            self._last_pass = handle
            yield from self._survivor.again_after_recovery(partial(self._pass, loader, make_feed, name, self._limits))
        elif self._enter(name):
            if isinstance(feed, NumberFeed) and (total is None or loader is ENDLESS):
                feed.reopen(self.current, name, self._tracked.saved_feeds.get(f"{name}/{name}"))
            if self._resumes_in_a_pass() or self._has_work(self._steps_left(total)):
                yield from self._run(name, handle, partial(self._each_step, loader, make_feed, total, name))
            else:
                _log.debug("the loop %r has nothing left to do", name)
                self._tracked.arrive()

    def _close_earlier(self, refusal: str, *, outermost: bool) -> None:
        """End the previous loop, whose iterator the script may still hold. Raise `refusal` if the new one is nested."""
        if self.failure:
            raise self.failure
        earlier = self._outermost if outermost else self._last_pass
        if not earlier or not earlier.is_open:
            return
        in_body = earlier.caller.is_in_body()
        trained = self._position.step > self._first_step or self._tracked.gradients.optimizer_stepped
        if in_body or (in_body is None and not trained):  # the second case is two loops that are zipped
            raise UsageError(refusal)
        earlier.refusal = refusal
        self._leave(earlier, _WayOut.BREAK)

    def _on_close(self, handle: OpenLoop) -> None:
        """End a loop whose iterator was closed or dropped early. This usually runs in a finalizer."""
        if handle is self._resumed_in and handle.caller.is_asking() and not handle.caller.raised():
            self._reporter.ended_by_a_wrapper()
        if handle is not self._outermost:
            handle.items.close()
        elif handle.caller.raised():
            self._leave(handle, self._after_raising())
        else:
            self._leave(handle, _WayOut.BREAK)
            if self.boundaries.signals.received:  # Python would swallow SystemExit here
                self._metric_buffer.close()
                self.boundaries.signals.die()

    def _after_raising(self) -> _WayOut:
        """Classify an exception that ended a loop. Only a clean `sys.exit(0)` is not an error."""
        exit = self._exits.under_way()
        # Lightning and Hugging Face do more of a step after calling the script's code, so an exit leaves half a step.
        if not exit or not exit.clean or (self._limits and self._limits.set_by_a_framework):
            return _WayOut.ERROR
        assert self._outermost
        if self._outermost.caller.is_in_body(exit.stack) is False:
            return _WayOut.BREAK
        self._exit = exit
        return _WayOut.EXIT

    def _leave(self, handle: OpenLoop, way_out: _WayOut) -> None:
        """Close a loop's generator. `_run` then sees GeneratorExit, and acts on `way_out`."""
        _log.debug("the script left its loop at step %d: %s", self._position.step, way_out)
        self._way_out = way_out
        try:
            self._close_last_pass()
            handle.items.close()
        except Exception as error:
            _log.debug("ending the loop failed", exc_info=True)
            self.failure = error
            raise

    def _close_last_pass(self) -> None:
        """Close the newest pass. After a `break`, a wrapper that the script holds may have kept it open."""
        if self._last_pass and self._last_pass.is_open:
            self._last_pass.items.close()

    def _enter(self, name: str) -> bool:
        """Begin an outermost loop. Return False if it ended before the snapshot, so that a resumed script skips it."""
        position = self._position
        if name in self._entered:
            raise UsageError(
                f"the loop {name!r} has run before, so it could not resume: use `for epoch in job.epochs(n)` "
                "in place of your own range of epochs, or give each stage its own name="
            )
        self._entered.add(name)
        if self._tracked.replaying and name in position.loops:
            self._restore_loaders(name)
        if self._tracked.replaying and name != position.loop:
            if name in position.loops:
                _log.debug("skipping the loop %r, which ended before the snapshot", name)
                self.current = position.loops[name]
                self._tracked.mark_rngs(f"after {name}")
                return False
            if not position.loop_ended:
                raise UsageError(f"the run was saved in the loop {position.loop!r}, but the script begins {name!r}")
            self._tracked.arrive()
        self.current = position.loops.setdefault(name, Loop())
        return True

    def _restore_loaders(self, name: str) -> None:
        """Restore the loaders that the loop `name` has used, other than that of the pass which was under way."""
        reused_loaders.restore(self._tracked.saved_feeds, name, self._position.loops[name].open_pass, self._starts)
        if name == self._position.loop:
            self._side_loaders.restore(self._tracked.saved_record("side_loaders") or [])

    def _resumes_in_a_pass(self) -> bool:
        """Whether the snapshot is from inside an epoch. The rest of its body must run, even with no step left to do."""
        return self._tracked.replaying and self.current.open_pass is not None and not self._position.loop_ended

    def _has_work(self, more: bool) -> bool:
        return more and not self.current.broken and not self._position.stopped

    def _steps_left(self, total: int | None) -> bool:
        return self.current.epoch < 1 if total is None else self.current.steps < total

    def _run(self, name: str, handle: OpenLoop, items: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Run an outermost loop that has work to do. Unless an exception ends it, it ends with a checkpoint."""
        position = self._position
        _log.debug("the loop %r begins at step %d: %s", name, position.step, self.current)
        position.loop, position.loop_ended = name, False
        self._tracked.at_rest = False
        self._passes_entered.clear()
        self.cut_short = False
        self._tracked.loop_begins(name)
        self._outermost, self._last_pass, self._dropped_step = handle, None, None
        self._way_out, self._first_step = _WayOut.ERROR, position.step
        signals = self.boundaries.signals
        signals.catch()
        self._exits.start()
        self._survivor.loop_begins(in_a_framework=bool(self._limits and self._limits.set_by_a_framework))

        def to_the_end() -> Iterator[Any]:
            yield from items()
            self._end(name, save=True, may_exit=True)

        try:
            yield from self._survivor.again_after_recovery(to_the_end)
        except GeneratorExit:
            self._survivor.loop_is_left()
            if self._way_out is _WayOut.EXIT:
                self._save_for_a_rerun()
            else:  # an error ends the loop too, since a script that catches it goes on to its next loop
                self.current.broken = True
                self._end(name, save=self._way_out is _WayOut.BREAK, may_exit=False)
            raise
        finally:
            self._survivor.loop_ended()
            self._limits = None
            self._exits.stop()
            signals.release()
            self._reporter.loop_ended(name)
        if signals.received:  # it came after the last vote, as during the wait for the final checkpoint
            _log.debug("exiting for signal %d, which came after the last vote", signals.received)
            raise SystemExit(128 + signals.received)

    def _end(self, name: str, *, save: bool, may_exit: bool) -> None:
        _log.debug("the loop %r ends at step %d; save=%s", name, self._position.step, save)
        self._position.loop_ended = True
        self._tracked.mark_rngs(f"after {name}")
        if save and not self._tracked.replaying:
            self._at_boundary(Boundary.END, may_exit=may_exit)

    def _save_for_a_rerun(self) -> None:
        """Save after `sys.exit(0)` inside a loop.

        The step, or the epoch's body, counts as complete if it has trained. Otherwise a rerun begins it again.
        """
        tracked, step, last_pass = self._tracked, self._position.step, self._last_pass
        if tracked.replaying:
            return
        in_step = not self._limits or bool(last_pass and last_pass.caller.is_in_body(self._exit.stack) is not False)
        if unfinished := self._dropped_step is not None if in_step else last_pass is None:
            if self.boundaries.snapshot_step == step:
                _log.debug("sys.exit: the newest snapshot is of step %d already", step)
                tracked.at_rest = True
                return
            if in_step and tracked.gradients.accumulating():
                self._reporter.exited_in_half_a_step(step, self.boundaries.snapshot_step)
                return
            if self._dropped_step and in_step:
                self._dropped_step.put_back()
        elif not in_step and not self.cut_short:
            self._next_epoch()
        self._reporter.exited(step, "step" if in_step else "epoch", again=unfinished)
        self._at_boundary(Boundary.END, may_exit=False)

    def _each_epoch(self, limits: LoopLimits) -> Iterator[int]:
        """Yield the epoch numbers of `job.epochs`, with a boundary between epochs."""
        loop = self.current
        if self._tracked.saved_record("persistent_workers") and not any(loop.passes.values()):
            persistent_workers.note_existing_loaders()
        if loop.open_pass is None:  # or else that epoch goes on, even one that a lower total had cut short
            self._tracked.arrive()
        while True:
            self._tracked.mark_rngs("epoch")
            yield loop.epoch
            self._close_last_pass()
            if self._tracked.replaying:
                raise UsageError(f"the run was saved in job.steps(name={loop.open_pass!r}), which the script skipped")
            if self.cut_short:
                return
            if limits.epochs is None and not any(loop.passes.values()):
                raise UsageError(f"epoch {loop.epoch} had no step, so the loop would never end")
            self._next_epoch()
            if self._has_work(limits.allow_an_epoch(loop)):
                self._at_boundary(Boundary.EPOCH)
            if not self._has_work(limits.allow_an_epoch(loop)):
                return

    def _each_step(self, loader: Any, make_feed: FeedMaker, total: int | None, name: str) -> Iterator[Any]:
        """Yield the batches of an outermost `job.steps`: one pass, or as many as it takes to reach `total`."""
        loop = self.current
        if loop.open_pass is None:
            self._tracked.arrive()
        while self._tracked.replaying or self._has_work(self._steps_left(total)):
            if not (yield from self._pass(loader, make_feed, name, LoopLimits(1 if total is None else None, total))):
                return
            if total is not None and not loop.passes[name]:
                raise UsageError(f"the loader gave no batch in epoch {loop.epoch}, so {total:,} steps never come")
            self._next_epoch()
            if self._has_work(self._steps_left(total)):
                self._at_boundary(Boundary.EPOCH)

    def _next_epoch(self) -> None:
        faults.point("after epoch", self._position.step)
        self.current.epoch += 1
        self.current.passes, self.current.open_pass = {}, None
        self._passes_entered.clear()
        self._last_pass = None

    def _pass(self, loader: Any, make_feed: FeedMaker, name: str, limits: LoopLimits) -> Generator[Any, None, bool]:
        """Yield what is left of one epoch of one loader, with a boundary after each step. Return whether it ran out."""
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
            self._survivor.pass_begins(in_an_epoch=self._limits is not None)
            self._at_boundary(Boundary.ENTRY)
        left = limits.steps_left(loop, length)
        self._reporter.pass_began(key, feed, None if left is None else position.step + left)
        self._first_step = position.step
        if tracked.replaying or (self._resumed_at == position.step and not self._limits):
            self._resumed_in = self._last_pass or self._outermost
        _log.debug("opening the loader of %s at batch %d of epoch %d", key, loop.passes[name], loop.epoch)
        self._survivor.pass_opens(key, loader)
        with tracked.arriving():
            start = self._starts[key] = EpochStart(loader, tracked.objects.values(), self._starts.get(key))
            batches = feed.open(loop.epoch, loop.passes[name], tracked.take_saved_feed(key), start)
        tracked.use_feed(key, feed)
        self._survivor.pass_opened(start)

        with self._probe.stepping(), start.running():
            while not position.stopped and limits.allow_a_step(loop, name):
                self.batch_asked_for = time.perf_counter()
                try:
                    batch = next(batches)
                except StopIteration:
                    return True
                yield from self._step(feed, batch, name)
                if not self._script_reviewed:
                    self._review_script(loader)
                last = loop.passes[name] == length or not limits.allow_a_step(loop, name)
                # After the next step comes the script's own code, which may well have collectives.
                self.boundaries.nears_the_end = limits.steps_left(loop, length) == 1
                self.boundaries.nears_an_epochs_end = self._limits is not None and loop.passes[name] + 1 == length
                self._at_boundary(Boundary.STEP, epoch_ending=self._limits is not None and last)
        self.cut_short = (position.stopped or limits.total_reached(loop)) and loop.passes[name] != length
        return loop.passes[name] == length

    def _step(self, feed: Feed, batch: Any, name: str) -> Iterator[Any]:
        """Yield one batch to the script, and count the step. One that is left early counts if the optimizer stepped."""
        step, loop, gradients = self._position.step, self.current, self._tracked.gradients
        gradients.begin_step()
        numbers = self.boundaries.state_checks.numbers
        numbers.begin_step(step, partial(_describe_batch, feed, loop.epoch, loop.passes[name]))
        if tracer := self.boundaries.tracer:
            tracer.see_batch(feed.contents() if isinstance(feed, AccumulatingFeed) else batch)
        faults.point("before step", step)
        self.feed, self._batch, self._dropped_step, self._exits.seen = feed, batch, None, None
        try:
            if not numbers.skips(step):
                with self.boundaries.resume_check.step(batch):
                    yield batch
            elif self._limits and self._limits.in_place_of_skipped:
                yield self._limits.in_place_of_skipped(batch)
        except GeneratorExit:
            if gradients.optimizer_stepped:
                self._count_step(name)
            else:
                self._dropped_step = feed
            raise
        finally:
            self.feed = self._batch = None
        if isinstance(feed, AccumulatingFeed):
            feed.end_step()
        faults.point("after step", step)
        self._count_step(name)

    def _review_script(self, loader: Any) -> None:
        """After this process's first step, report the script's variables that a resume would lose."""
        self._script_reviewed = True
        if not (self._limits and self._limits.set_by_a_framework):
            for text in unsupported.notices([loader, *(each.target for each in self._tracked.objects.values())]):
                self._reporter.say(text)

    def _count_step(self, name: str) -> None:
        self._probe.step_ended()
        self._position.step += 1
        self.current.steps += 1
        self.current.passes[name] += 1

    def _at_boundary(self, boundary: Boundary, *, may_exit: bool = True, epoch_ending: bool = False) -> None:
        """Vote, report progress and logged values, and then save or stop as the ranks agreed. Collective."""
        with self._survivor.at_boundary():
            if boundary is Boundary.END:
                self._survivor.need_every_rank()
            agreed = self.boundaries.vote(boundary, may_exit=may_exit, epoch_ending=epoch_ending)
            self._reporter.progressed(self._position.step, self.current, self._metric_buffer.flush(agreed.metrics_due))
            if boundary is Boundary.END:
                self._survivor.loop_ends()
            self.boundaries.act(boundary, agreed)


def _describe_batch(feed: Feed, epoch: int, number: int) -> str:
    ids = feed.sample_ids(number)
    return f"batch {number:,} of epoch {epoch:,}" + (ids and f", with the samples {ids}")
