"""`perdure.init` and the `Job` that it returns: the API of a training script.

`Job` checks its arguments and passes the work on. A *boundary* is the point between two steps, or after an epoch's
body, at which the ranks may take a snapshot. A resumed script *replays* until it is back at the boundary where its
state was saved; until then `log`, `save` and `stop` do nothing.
"""

import atexit
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, overload

import torch
import yaml

from perdure.engine import arguments
from perdure.engine.accumulation import loss_weight, obstacles
from perdure.engine.accumulation.exact import make_kernels_deterministic
from perdure.engine.accumulation.feed import AccumulatingFeed
from perdure.engine.accumulation.micro_batches import MicroBatches
from perdure.engine.data import inexact
from perdure.engine.data.feed_choice import feed_for
from perdure.engine.data.feeds import Feed
from perdure.engine.data.loader import Loader
from perdure.engine.data.own_iteration import with_positions
from perdure.engine.data.streams.feed_choice import stream_feed_for
from perdure.engine.distributed.group import Group
from perdure.engine.exit_handler import ExitHandler
from perdure.engine.frameworks.pretrained import Descriptions
from perdure.engine.in_place import start as in_place
from perdure.engine.in_place.recovery import Recovery
from perdure.engine.links.daemon import DaemonLink, Link
from perdure.engine.links.standalone import StandaloneLink
from perdure.engine.logs import launch_record
from perdure.engine.logs.logger import Logger
from perdure.engine.logs.metric_buffer import MetricBuffer
from perdure.engine.loop.boundaries import Boundaries
from perdure.engine.loop.limits import LoopLimits
from perdure.engine.loop.loops import FeedMaker, Loops
from perdure.engine.loop.progress import Reporter
from perdure.engine.loop.step_numbers import ENDLESS, NumberFeed, range_in
from perdure.engine.loop.survivor import Survivor
from perdure.engine.metrics.best import Best
from perdure.engine.metrics.means import as_value
from perdure.engine.metrics.meters import Meters
from perdure.engine.metrics.validation import validate
from perdure.engine.tracking import unsupported
from perdure.engine.tracking.discovery import track_library_objects
from perdure.engine.tracking.initial_weights import Weights
from perdure.engine.tracking.kept import Kept, Variable
from perdure.engine.tracking.tracked import Tracked
from perdure.errors import UsageError
from perdure.events import Notice, printable
from perdure.ipc.variables import ADDRESS_VARIABLE
from perdure.monitoring import debug_log
from perdure.probe import probe
from perdure.state.format import pretrained
from perdure.state.format.manifest import checked_name
from perdure.state.format.shards import is_dtensor
from perdure.state.restore.flat_view import INTERNAL_PREFIX
from perdure.state.restore.saved import SavedState, checkpoint_files
from perdure.state.snapshots.records import Source

_log = logging.getLogger(__name__)

Item = TypeVar("Item")
AnyLogger = TypeVar("AnyLogger", bound=Logger)

_MAX_PHASE_NAME = 100

_job: "Job | None" = None


def init(*, run_dir: str | os.PathLike[str] | None = None, exact: bool = False) -> "Job":
    """Join the job: choose this rank's device, and create the process group or adopt the existing one.

    All ranks must call it. A second call returns the same job.

    Args:
        run_dir: Where to save under plain `torchrun` or `python`. The default is `PERDURE_RUN_DIR`; with neither,
            nothing is saved. Under `perdure run` it is ignored in favour of the daemon's run directory.
        exact: Make `job.accumulated_steps` give the same bits on any number of ranks.

    Raises:
        UsageError: The run directory or its saved state cannot be used, a `PERDURE_` variable is invalid, or
            `exact=True` was not in the first call.

    Example:
        job = perdure.init()
        model = Net().to(job.device)
    """
    global _job
    if _job is None:
        link: Link
        under_daemon = ADDRESS_VARIABLE in os.environ  # a standby worker waits at this read
        debug_log.configure()  # only now, since it reads the whole environment
        if under_daemon:
            link = DaemonLink()  # first, so that a failure to form the process group is reported to the daemon
            _job = Job(Group(link.welcome.watched, may_shrink=exact and bool(in_place.connections)), link, exact)
            if run_dir and Path(run_dir).absolute() != _job.run_dir:
                link.emit(Notice(printable(f"init(run_dir={str(run_dir)!r}) is ignored here; use --run-dir")))
        else:
            group, path = Group(), run_dir or os.environ.get("PERDURE_RUN_DIR")
            _job = Job(group, StandaloneLink(group, Path(path).expanduser().absolute() if path else None), exact)
    elif exact and not _job.exact:
        raise UsageError("exact=True belongs in the first call of perdure.init")
    return _job


class Job:
    """One rank's handle on a training job. Get it from `perdure.init`.

    A *boundary* is the point between two steps, or after an epoch's body. Snapshots are taken only there.

    Attributes:
        rank, local_rank, world_size: As in torchrun. They may change at a restart.
        device: The device that this rank trains on.
        run_id: The run's identifier, which is the same after every restart.
        run_dir: The run directory, or None if nothing is saved.
        resumed: Whether this process continues from a saved state.
        exact: Whether `perdure.init` was given `exact=True`.
    """

    def __init__(self, group: Group, link: Link, exact: bool) -> None:
        welcome = link.welcome
        self.rank: int = group.rank
        self.local_rank: int = group.local_rank
        self.world_size: int = group.size
        self.device: torch.device = group.device
        self.run_id: str = welcome.run_id
        self.run_dir: Path | None = Path(os.fsdecode(welcome.run_dir)) if welcome.run_dir else None
        self.resumed: bool = welcome.source is not None or welcome.standby
        self.exact: bool = exact

        _log.debug("rank %d of %d on %s, in generation %d", self.rank, self.world_size, self.device, welcome.generation)
        _log.debug("resuming from %s; exact=%s", welcome.source and welcome.source.id, exact)
        self._group = group
        self._link = link
        if exact:
            make_kernels_deterministic(self.device)
        inexact.configure(welcome.inexact_resume, link.emit)
        weights = Weights(welcome.start, link.emit) if welcome.start else None
        self._tracked = tracked = Tracked(group, weights, link.emit, exact, welcome.apply_settings)
        tracked.standing_by = welcome.standby
        connections, recovery = in_place.connections, None
        if connections and isinstance(link, DaemonLink):
            recovery = Recovery(connections, link, group, tracked, self._begin_generation)
        self._reporter = Reporter(link.emit)
        self._metric_buffer = MetricBuffer(group, tracked, self.run_id, self.run_dir, link.emit)
        self._boundaries = Boundaries(group, link, tracked, self._metric_buffer, in_place=recovery is not None)
        group.failures = survivor = Survivor(recovery, tracked, self._boundaries)
        self._loops = Loops(tracked, self._boundaries, self._reporter, self._metric_buffer, survivor)
        self._variables: dict[str, Variable] = {}
        self._kept = Kept(self._variables)
        self._meters: dict[str, Meters] = {}
        tracked.add_record("meters", self._meters_state)
        tracked.add_record(pretrained.RECORD, Descriptions(tracked).state)
        if not welcome.standby:
            self._begin_generation()
        self._at_exit = ExitHandler(group, link, tracked, self._loops, self._reporter, self._metric_buffer)
        atexit.register(self._at_exit.close)

    @property
    def step(self) -> int:
        """The number of steps completed over all loops, so 0 inside the first step."""
        self._tracked.await_state()
        return self._tracked.position.step

    @property
    def epoch(self) -> int:
        """The number of epochs completed in the current loop."""
        self._tracked.await_state()
        return self._loops.current.epoch

    @property
    def step_in_epoch(self) -> int:
        """The number of steps completed in this epoch. Unlike `enumerate`, it does not restart from 0 at a resume."""
        self._tracked.await_state()
        return sum(self._loops.current.passes.values())

    @property
    def cut_short(self) -> bool:
        """Whether `stop` or a `total` ended this epoch's steps early.

        Such an epoch is not complete, but the rest of its body still runs. Check this before stepping a scheduler.
        """
        return self._loops.cut_short

    def track(self, /, **objects: Any) -> None:
        """Save these objects with every snapshot and, if the job is resuming, restore them in place now.

        All ranks must call it. Call it again to add more. It holds the objects and not the variables, so use `keep`
        for a value that the script replaces, and a tracked container for such an object.

        Args:
            **objects: Each is saved under its keyword. It may be anything with `state_dict` and `load_state_dict`, a
                collection of such things, or a dict, list, dataclass, Namespace, tensor, array or random number
                generator. It may also be a loader that the script iterates by itself, or a generator over one such as
                `cycle(loader)`, before its first `iter` or `next`.

        Raises:
            UsageError: An object cannot be tracked, or a module that is not wrapped in `PerRank` differs between ranks.

        Example:
            job.track(model=model, optimizer=optimizer, scheduler=scheduler)
        """
        objects = with_positions(objects, self.world_size, lambda: self.step)
        unsupported.refuse(objects)
        self._tracked.add(objects)

    def keep(self, /, **defaults: Any) -> Kept:
        """Return a namespace of plain variables that are saved with every snapshot, each rank's own.

        All ranks must call it. If the job is resuming, the variables have their saved values now, and get them again
        when the script reaches the point of the snapshot. Call it again to add more to the same namespace.

        Args:
            **defaults: Each variable's value in a new run. It is ignored for a name that is kept already. A value is
                None, a number, a string, a tensor, an array or a container of these, and may change its type or shape.

        Raises:
            UsageError: A value cannot be saved. Also on assigning such a value, or to a name that was not given here.

        Example:
            kept = job.keep(best=math.inf, tokens=0)
            for step in job.steps(total=80_000):
                kept.tokens += ...
        """
        new = {name: Variable(name, value) for name, value in defaults.items() if name not in self._variables}
        self._tracked.add({variable.key: variable for variable in new.values()})
        self._variables |= new
        return self._kept

    def epochs(self, count: int | None = None, total: int | None = None, *, name: str = "train") -> Iterable[int]:
        """Iterate over the numbers of the epochs that are left. After a resume, finished epochs are skipped.

        All ranks must run the loop, and leave it at the same step. It ends with a checkpoint.

        Args:
            count: The number of epochs.
            total: A limit on the loop's steps. The epoch that reaches it is the last.
            name: Identifies the loop's saved position. To train in stages, give each loop its own.

        Raises:
            UsageError: Neither limit is given, an argument is invalid, loops are nested, or `name` has already run.
            SystemExit: After saving, when the job gets a stop signal or restarts to let a host join.

        Example:
            for epoch in job.epochs(10):
                for x, y in job.steps(loader):
                    ...
        """
        if count is None and total is None:
            raise UsageError("training needs an end: a number of epochs, a total of steps, or both")
        limits = LoopLimits(arguments.count("job.epochs", count), arguments.count("total", total))
        track_library_objects(self._tracked, arguments.name(name))
        return _Loop(partial(self._loops.epochs, limits, arguments.name(name)))

    @overload
    def steps(self, loader: Iterable[Item], total: int | None = None, *, name: str = "train") -> Iterable[Item]: ...

    @overload
    def steps(self, *, total: int, name: str = "train") -> Iterable[int]: ...

    def steps(self, loader: Any = None, total: int | None = None, *, name: str = "train") -> Iterable[Any]:
        """Iterate over the batches that are left of this epoch. Each is one step, after which a snapshot may be taken.

        All ranks must run the loop for the same number of steps. To end it from one rank, call `stop`.

        Args:
            loader: A `perdure.Loader`, a `DataLoader`, or any iterable that can be started again. Without one, the
                script gets its own data, and the items are the numbers from 0 to `total` - 1 that are left.
            total: Run this many steps, over any number of epochs. A later launch may raise it. Inside `epochs` it is
                only for a loop with no loader, and counts the steps of each epoch.
            name: Identifies the loop's saved position. Each stage, and each loop within one epoch, needs its own.

        Raises:
            UsageError: An argument is invalid, loops are nested, `name` has already run, the ranks are at different
                steps, or the job is exact and so needs `accumulated_steps`.
            SystemExit: After saving, when the job gets a stop signal or restarts to let a host join.

        Example:
            for x, y in job.steps(loader, total=80_000):
                optimizer.zero_grad()
                job.backward(cross_entropy(model(x), y))
                optimizer.step()
        """
        if self.exact:
            raise UsageError(obstacles.refusal("job.steps, which splits a batch by rank; use job.accumulated_steps"))
        if loader is None:
            if total is None:
                raise UsageError("job.steps needs a loader, or total= for a script that gets its own data")
            loader = ENDLESS
        return self._steps(loader, self._feed_for, total, name)

    def accumulated_steps(
        self,
        loader: Loader,
        micro_batch_size: int,
        total: int | None = None,
        *,
        name: str = "train",
        lockstep: bool = False,
    ) -> Iterable[MicroBatches]:
        """Like `steps`, with gradient accumulation: each item is this rank's micro-batches of one global batch.

        When the loop over them ends, the gradient is that of the mean loss over the global batch, on any number of
        ranks. All ranks must run the loop. Track the model first.

        Args:
            loader: A `perdure.Loader`.
            micro_batch_size: The largest number of samples in one micro-batch.
            total: As for `steps`.
            name: As for `steps`.
            lockstep: Pad so that all ranks get the same number of micro-batches. Set it if the inner loop has a
                collective of your own.

        Raises:
            UsageError: As for `steps`. Also if `loader` is of another type, DDP has `static_graph=True`, or the job is
                exact and something would make its result depend on the number of ranks.
            SystemExit: As for `steps`.

        Example:
            for micro_batches in job.accumulated_steps(loader, micro_batch_size=8):
                optimizer.zero_grad()
                for x, y in micro_batches:
                    job.backward(cross_entropy(model(x), y))
                optimizer.step()
        """
        if not hasattr(micro_batch_size, "__index__") or micro_batch_size < 1:
            raise UsageError(f"micro_batch_size must be a positive integer, not {micro_batch_size!r}")
        if self._tracked.registry.stages():
            raise UsageError("a pipeline's schedule makes its own micro-batches; use job.steps and schedule.step")
        setting = int(micro_batch_size), bool(lockstep), self._group, self._tracked, self._link.emit
        return self._steps(loader, lambda loader: AccumulatingFeed(loader, *setting), total, name)

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
        """Call `loss.backward()`, scaled so that the ranks end up with the gradient of the global batch's mean loss.

        All ranks must call it, for every batch or micro-batch. The loss is also checked for NaN and Inf.

        Args:
            loss: The mean loss of this rank's batch or micro-batch.
            weight: How many things, such as tokens, `loss` is the mean of. The default is the number of samples. Give
                it on all ranks and for all of a step's micro-batches, or not at all.

        Raises:
            UsageError: `weight` is not one finite number of at least 0, or, under `accumulated_steps`, the call is
                outside the loop over micro-batches.

        Example:
            job.backward(cross_entropy(logits, labels), weight=(labels != -100).sum())
        """
        feed, size = self._loops.feed, None if weight is None else loss_weight.as_weight(weight)
        if feed:
            self._boundaries.state_checks.numbers.see_loss(loss_weight.counted(loss, size))
        if isinstance(feed, AccumulatingFeed):
            feed.backward(loss, size)
        elif size is None:
            loss_weight.backward(loss, feed.weight if feed else 1.0)
        else:
            size = size * 0 if feed and not feed.weight else size
            loss_weight.backward(loss, loss_weight.share_among_ranks(size, self.device, feed.group if feed else None))

    def log(self, /, **values: float | torch.Tensor) -> None:
        """Log numbers for this step. Each is later averaged over the ranks that gave it, weighted by their samples.

        Any rank may call it. It waits neither for other ranks nor for the GPU. The last value for a name and step wins,
        except in a loop over micro-batches, where the values are averaged.

        Args:
            **values: Numbers or one-element tensors, by name.

        Raises:
            UsageError: A value is not a single real number.

        Example:
            job.log(loss=loss, lr=scheduler.get_last_lr()[0])
        """
        if self._tracked.replaying:
            return
        feed, samples = self._loops.feed, self._loops.samples
        in_micro_batch = isinstance(feed, AccumulatingFeed) and feed.in_micro_batch
        for name, given in values.items():
            if isinstance(value := as_value(name, given), torch.Tensor) and value.ndim:
                raise UsageError(f"job.log takes single numbers, and {name} is shape {tuple(value.shape)}")
            self._metric_buffer.log(self._loops.step_under_way(), name, value, samples, replace=not in_micro_batch)
            if (tracer := self._boundaries.tracer) and not is_dtensor(value):
                tracer.see_value(name, value)

    def log_to(self, logger: AnyLogger) -> AnyLogger:
        """Send everything that is logged to `logger`, with one value a step however often the job restarts.

        Any rank may call it, and only rank 0's call has an effect.

        Args:
            logger: A `perdure.TensorBoard`, a `perdure.WandB`, or another `perdure.Logger`.

        Returns:
            `logger`.

        Raises:
            UsageError: `logger` is not a `perdure.Logger`.

        Example:
            tensorboard = job.log_to(perdure.TensorBoard())
        """
        if not isinstance(logger, Logger):
            raise UsageError(f"job.log_to takes a perdure.Logger, such as perdure.TensorBoard(), not {logger!r:.200}")
        # The logger's library may end its run in an exit handler that it registers on opening. The newest handler runs
        # first, so ours is registered after each opening.
        register = partial(atexit.register, self._at_exit.close_logs)
        self._metric_buffer.add_logger(logger, self._loops.step_under_way, register)
        return logger

    def meters(self, name: str = "train") -> Meters:
        """Return a set of running means that survives restarts. Any rank may call it.

        Args:
            name: Which set. The same name gives the same `Meters`.

        Raises:
            UsageError: `name` is not a string, or has a slash.
        """
        return self._meters.setdefault(arguments.name(name), Meters(self._group, self._tracked, self._loops))

    def validate(
        self,
        loader: Iterable[Item],
        score: Callable[[Item], Any],
        *,
        limit: int | None = None,
        rank_zero: bool = False,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Call `score` on each batch, with the tracked modules in evaluation mode and no gradients, and average.

        All ranks must call it. Each sample counts once. The modules' modes and the CPU's random number generators are
        put back afterwards.

        Args:
            loader: A `perdure.Loader`, which the ranks share. With `rank_zero`, any iterable of batches.
            score: Takes a batch, and returns its mean loss or a dict of means. If those are not over samples, the
                dict's `weight` says how many things they are over.
            limit: The largest number of batches to score.
            rank_zero: Score on rank 0 alone, while the other ranks wait.
            timeout: A deadline in seconds, as for `phase`.

        Returns:
            The means by name, the same on every rank. A bare loss is named `loss`.

        Raises:
            UsageError: `loader` is of the wrong type, `rank_zero` is used with a sharded model, a score is not a real
                number or tensor, or `limit` or `timeout` is invalid.

        Example:
            scores = job.validate(held_out, lambda batch: {"accuracy": accuracy_of(batch)})
        """
        with self.phase("validation", timeout):
            return validate(loader, score, arguments.count("limit", limit), rank_zero, self._group, self._tracked)

    def best(
        self, name: str = "best", *, mode: Literal["min", "max"], patience: int | None = None, min_delta: float = 0.0
    ) -> Best:
        """Return a `Best`, which keeps the best-scoring checkpoint and can stop the job early.

        All ranks must call it.

        Args:
            name: The checkpoint's name, as for `save`.
            mode: "min" if lower scores are better, "max" if higher ones are.
            patience: Stop the job after this many scores in a row that are no better. None never stops it.
            min_delta: A score must beat the best by more than this.

        Raises:
            UsageError: `name`, `mode` or `patience` is invalid.

        Example:
            best = job.best(mode="max", patience=5)
            for epoch in job.epochs(100):
                ...
                best.update(scores["accuracy"])
        """
        best = Best(checked_name(name), mode, patience, min_delta, self.rank, self._tracked, self._loops)
        self.track(**{f"{name}_score": best})
        return best

    def record(self, config: Any = None, files: Iterable[str | os.PathLike[str]] = ()) -> None:
        """Copy the command line, the script, `config` and `files` to a folder under `launches/` in the run directory.

        Any rank may call it, and only rank 0's call has an effect. Nothing is copied if a folder has the same contents
        already. A resumed run reports which keys of `config` have changed. A failure to write is only reported.

        Args:
            config: The settings, such as a dict, dataclass or Namespace. They are stored as YAML.
            files: More files to copy, of up to 64 MB each.

        Raises:
            UsageError: A file is unreadable or too large, or `config` contains itself or is nested too deeply.
        """
        if self.rank == 0 and self.run_dir:
            contents = launch_record.contents(config, [files] if isinstance(files, str | os.PathLike) else files)
            try:
                if (changed := launch_record.keep(self.run_dir, contents)) and self.resumed:
                    self._link.emit(Notice(printable(f"changed since the last start: the config's {changed}")))
            except (OSError, yaml.YAMLError) as error:
                self._link.emit(Notice(printable(f"could not record the launch, and training goes on: {error}")))

    def phase(
        self, name: str, timeout: float | None = None, *, may_block: bool = False
    ) -> AbstractContextManager[None]:
        """Return a context manager that names a stretch of this rank's work, for hang detection and the job's status.

        Any rank may call it.

        Args:
            name: Up to 100 characters.
            timeout: The seconds that the phase may take. It replaces the step's deadline.
            may_block: Whether the phase may wait without making progress, as an upload does. Otherwise standing still
                for `--hang-timeout` is a hang here too. It needs a `timeout`.

        Raises:
            UsageError: An argument is invalid.

        Example:
            with job.phase("upload", timeout=600, may_block=True):
                upload(samples)
        """
        if not isinstance(name, str) or not 0 < len(name) <= _MAX_PHASE_NAME:
            raise UsageError(f"a phase's name is a string of up to {_MAX_PHASE_NAME} characters, not {name!r:.200}")
        if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
            raise UsageError(f"a phase's timeout is a positive number of seconds, not {timeout!r}")
        if may_block and timeout is None:
            raise UsageError("a phase that may block needs a timeout, or nothing would catch a hang in it")
        return probe.current().phase(printable(name), timeout and float(timeout), bool(may_block))

    def save(self, name: str) -> None:
        """Have a named checkpoint written at the next boundary. A call on any one rank is enough.

        The newest checkpoint of each name is kept. After the last loop, the name goes to that loop's final checkpoint.

        Args:
            name: Up to 100 letters, digits and `_ . = + -`. It cannot have the form `step-N`.

        Raises:
            UsageError: `name` is invalid.
        """
        checked_name(name)
        if not self._tracked.replaying:
            _log.debug("job.save(%r) at step %d", name, self.step)
            self._boundaries.requested_names.add(name)

    def stop(self) -> None:
        """Finish the job: all ranks leave their loops at the next boundary. A call on any one rank is enough.

        The stop is saved, so a rerun does not train further.
        """
        if not self._tracked.replaying:
            _log.debug("job.stop() at step %d", self.step)
            self._boundaries.finish_requested = True

    def _begin_generation(self) -> None:
        """Go on from the state that the daemon names. Under `--recovery in-place` it does so again at each recovery."""
        welcome = self._link.welcome
        if welcome.absence.carry_on:
            return self._carry_on()
        if welcome.source:
            rank = self.rank if welcome.saved_rank is None else welcome.saved_rank
            self._tracked.resume_from(self._open(welcome.source, rank), by_choice=welcome.resumes_by_choice)
        saved = self._tracked.saved_record("meters") or {}
        for name in {*self._meters, *saved}:
            self.meters(name)._means.entries = saved.get(name, {})
        for part in (self._reporter, self._metric_buffer, self._boundaries, self._loops):
            part.begin_generation()
        return None

    def _carry_on(self) -> None:
        """Go on without the ranks that have failed. Rank 0 takes over what they had added to logs and meters."""
        source, absence = self._link.welcome.source, self._link.welcome.absence
        self._boundaries.begin_generation()
        self._reporter.carried_on(self.step)
        for number in absence.files if source and self.rank == 0 else ():
            assert source
            saved = self._open(source, number)
            self._metric_buffer.take_over(saved.load(INTERNAL_PREFIX + "log"), source.id.boundary)
            for name, entries in saved.load(INTERNAL_PREFIX + "meters").items():
                self.meters(name)._take_over(entries, source.id.boundary)
            saved.close()

    def _open(self, source: Source, rank: int) -> SavedState:
        open_file = checkpoint_files(source, self._link.report_damage) if source.folder else self._link.open_file
        return SavedState(source, rank, self.device, open_file)

    def _steps(self, loader: Any, make_feed: FeedMaker, total: int | None, name: str) -> Iterable[Any]:
        if not self._loops.in_epochs:
            track_library_objects(self._tracked, arguments.name(name))
        return _Loop(
            partial(self._loops.steps, loader, make_feed, arguments.count("total", total), arguments.name(name))
        )

    def _feed_for(self, loader: Any) -> Feed:
        if range_in(loader) is not None:
            return NumberFeed(loader)
        return stream_feed_for(loader, self._group) or feed_for(loader, self.world_size)

    def _meters_state(self) -> dict[str, Any]:
        return {name: meters._means.entries for name, meters in self._meters.items()}


class _Loop(Generic[Item]):
    """The iterable that `job.epochs` and `job.steps` return.

    It is not itself the iterator, so `break` drops the iterator at once even if a progress bar holds this object.
    """

    def __init__(self, start: Callable[[], Iterator[Item]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Item]:
        return self._start()
