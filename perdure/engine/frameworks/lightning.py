"""`perdure.LightningCallback`: Lightning's own steps and hooks, inside the loops of a `Job`.

Lightning's own resume in mid-epoch is not exact, so it is never told of a restart. Its epoch begins as usual, and its
counters are restored with everything else just before the next batch. This relies on the internals of its fit loop.
"""

import itertools
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import xxhash

from perdure.engine.data.feeds import length_of
from perdure.engine.data.loader import Loader
from perdure.engine.frameworks.lightning_replay import PACKAGES, Replay
from perdure.engine.frameworks.lightning_state import LightningState, begin_at_an_epoch
from perdure.engine.frameworks.read_ahead import ReadAhead
from perdure.engine.job import Job, init
from perdure.engine.loop import signals
from perdure.engine.loop.limits import LoopLimits
from perdure.engine.naming import suffixes
from perdure.errors import UsageError
from perdure.events import Notice

_log = logging.getLogger(__name__)

_suffixes = suffixes()
_failed_trials: list[BaseException] = []


def LightningCallback() -> Any:
    """Return a callback that makes a Lightning `Trainer` save its state with perdure, and resume at the exact batch.

    It takes no arguments, and works with `lightning` or `pytorch_lightning`, whichever the script has imported. All
    ranks must give it to their trainer. What Lightning logs also goes to `job.log`.

    Raises:
        UsageError: If neither package has been imported. Later, `trainer.fit` raises it for a strategy other than DDP
            or one device, for a `dataloader_iter` argument, for `StochasticWeightAveraging` with BatchNorm, and for a
            `perdure.Loader` that has no length or is one of several training loaders.
        BaseException: In a Hydra sweep, the error of an earlier trial that failed, so that the job restarts from it.

    Example::

        trainer = lightning.Trainer(strategy="ddp", callbacks=[perdure.LightningCallback()])
        trainer.fit(module, loader)
    """
    if _failed_trials:  # Hydra would go on with the next trial, and the failed one would never be resumed
        raise _failed_trials[0]
    return _subclass(_Callback, "Callback", _imported())()


def _imported() -> tuple[str, ...]:
    if not (packages := tuple(name for name in PACKAGES if name in sys.modules)):
        raise UsageError("import lightning or pytorch_lightning before making a perdure.LightningCallback")
    return packages


@cache
def _subclass(ours: type, base: str, packages: tuple[str, ...]) -> type:
    """Derive from `ours` and from `base` of each imported package, since each package accepts only its own classes."""
    modules = [sys.modules[name].loggers if base == "Logger" else sys.modules[name] for name in packages]
    return type(f"Perdure{base}", (ours, *(getattr(module, base) for module in modules)), {})


class _Callback:
    """The callback's hooks. `_subclass` adds Lightning's base class."""

    _job: Job
    _fit: "_Fit | None" = None

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self._job, self._fit = init(), None
        if stage != "fit":
            return
        kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
        if not kinds & {"DDPStrategy", "SingleDeviceStrategy"} or kinds & {"DeepSpeedStrategy", "XLAStrategy"}:
            raise UsageError(f"perdure takes Lightning's DDP or one device, and not {type(trainer.strategy).__name__}")
        self._fit = _Fit(self._job, trainer)
        _log.debug("taking over Lightning's fit loop, under %s", type(trainer.strategy).__name__)
        trainer.fit_loop.run = self._fit.run
        trainer._signal_connector.register_signal_handlers = lambda: None  # Lightning's would stop in mid-step
        if self._job._tracked.replaying:
            trainer.num_sanity_val_steps = 0

    def on_exception(self, trainer: Any, module: Any, error: BaseException) -> None:
        if self._fit and self._fit.trial:
            _log.debug("a trial of the Hydra sweep failed with %s, so no later trial may start", type(error).__name__)
            _failed_trials.append(error)

    def on_before_backward(self, trainer: Any, module: Any, loss: torch.Tensor) -> None:
        """Do what `job.backward` does: check the loss for NaN, and weight it by this rank's share of the batch."""
        if feed := self._job._loops.feed:
            self._job._boundaries.state_checks.numbers.see_loss(loss.detach())
            if feed.weight != 1:
                loss.register_hook(partial(torch.mul, other=feed.weight))


class _Logger:
    """Hands what Lightning logs to `job.log`."""

    name, version, save_dir = "perdure", "", ""

    def __init__(self, save_dir: str) -> None:
        self.save_dir = save_dir

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        init().log(**{name: value for name, value in metrics.items() if isinstance(value, int | float)})

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing: `job.record` is the way to keep hyperparameters."""


class _Fit:
    """One call of `trainer.fit`, whose epochs and batches are driven by the job's loops."""

    def __init__(self, job: Job, trainer: Any) -> None:
        self._job = job
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self._suffix = next(_suffixes)
        self.trial = _trial(job)
        self._name = f"train{self._suffix}{self.trial}"
        self._replay = Replay(job, trainer, self._name, self._suffix)
        self._ahead = ReadAhead(job._tracked)

    def run(self) -> None:
        """Replaces the `run` method of Lightning's fit loop."""
        with closing(self._replay):
            self._run()

    def _run(self) -> None:
        job, trainer, loop = self._job, self._trainer, self._loop
        if not any(isinstance(logger, _Logger) for logger in trainer.loggers):
            trainer.loggers = [*trainer.loggers, _subclass(_Logger, "Logger", _imported())(trainer.default_root_dir)]
        loop.setup_data()
        if loop._combined_loader is None or not loop.max_batches:
            _log.debug("%s has no training batches", self._name)
            return
        loader = self._take_loader()
        begin_at_an_epoch(trainer, job._tracked, self._name)
        state = self._track(loader)
        loop.reset()
        self._replay.start_training()
        state.done = loop.done
        steady = isinstance(loop.max_batches, int) and not trainer.reload_dataloaders_every_n_epochs
        length = loop.max_batches if steady else None
        epochs = None if loop.max_epochs == -1 else loop.max_epochs
        limits = LoopLimits(epochs, None, length, lambda: state.done, self._batches_to_go, self._without_its_batch)
        for _ in job._loops.epochs(limits, self._name):
            self._replay.start_epoch()
            if (newer := self._take_loader()) is not None:  # Lightning has reloaded the training loaders
                _log.debug("%s has new training loaders", self._name)
                loader = newer
            with trainer.profiler.profile("run_training_epoch"):
                self._run_epoch(loader)
            if not job._loops.cut_short:
                loop.on_advance_end()
            state.done = loop.done
        loop.on_run_end()

    def _batches_to_go(self) -> int | None:
        """Return how many batches `max_steps` still allows. That is unknown under manual optimization."""
        trainer = self._trainer
        if trainer.max_steps == -1 or not trainer.lightning_module.automatic_optimization:
            return None
        return int(max(0, trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)

    def _without_its_batch(self, item: Any) -> Any:
        """Lightning trains on no batch that is None, but counts it, and validates and steps schedulers on time."""
        return item._replace(batch=None) if isinstance(item, _Marked) else None

    def _run_epoch(self, loader: Any) -> None:
        epoch, length = self._loop.epoch_loop, self._loop.max_batches
        epoch.reset()
        for item in self._job.steps(loader, name=self._name):
            batch, last = item if isinstance(loader, _LookingAhead) else (item, self._job.step_in_epoch + 1 == length)
            fetcher = _Fetcher(batch, last)
            try:
                epoch.advance(fetcher)
            except StopIteration:  # `on_train_batch_start` has ended the epoch
                break
            epoch.on_advance_end(fetcher)
            if epoch.done:  # leave before the next boundary: a run resumed there could not reach the epoch's end hooks
                break

    def _take_loader(self) -> Any:
        """Take the training loader from Lightning. Return None if Lightning has made no new one since the last call."""
        loop = self._loop
        if loop._data_fetcher is None:
            return None
        if type(loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher":
            raise UsageError("perdure cannot tell where a training_step that takes a dataloader_iter is in its data")
        combined = loop._combined_loader
        loop._data_fetcher.teardown()  # Lightning has already started to iterate over it
        loop._data_fetcher = None
        if combined.iterables is combined.flattened[0] and length_of(combined.iterables) is not None:
            return combined.iterables
        if any(isinstance(loader, Loader) for loader in combined.flattened):
            raise UsageError("under Lightning a perdure.Loader must have a length, and be the only training loader")
        return _LookingAhead(combined, self._ahead)

    def _track(self, loader: Any) -> LightningState:
        """Track the trainer's model, optimizers, schedulers, data module and own state."""
        job, trainer = self._job, self._trainer
        for owner in (trainer.lightning_module, *trainer.callbacks):
            kind = type(owner).__name__
            if getattr(owner, "_model_contains_batch_norm", False):
                raise UsageError(f"{kind} adds an epoch for BatchNorm that cannot be resumed; take WeightAveraging")
            if not type(owner).on_save_checkpoint.__module__.startswith(PACKAGES):
                advice = "is not called for snapshots; give what it saves to job.track"
                job._link.emit(Notice(f"{kind}.on_save_checkpoint {advice}"))
        self._replay.progress.note_settings()
        state = LightningState(trainer, loader, job.world_size, self._replay, self._ahead)
        fixed = {"precision": trainer.precision_plugin, "datamodule": trainer.datamodule, "lightning": state}
        job.track(**{name + self._suffix: it for name, it in fixed.items() if it is not None})
        job._tracked.follow(self._replay.changes.parts, restore=not job._tracked.replaying)
        return state


class _Fetcher:
    """Stands in for Lightning's data fetcher, and gives it the one batch that `job.steps` has just yielded."""

    def __init__(self, batch: Any, last: bool) -> None:
        self.batch, self.done = batch, last

    def __next__(self) -> tuple[Any, int, int]:
        return self.batch, 0, 0


class _Marked(NamedTuple):
    batch: Any
    is_last: bool


class _LookingAhead:
    """Wraps several loaders, or one with no length, and reads ahead to tell Lightning which batch is the last."""

    def __init__(self, combined: Any, ahead: ReadAhead) -> None:
        self.loaders = combined.flattened
        self._combined = combined
        self._ahead = ahead
        first = combined.flattened[0]
        self.batch_size, self.generator = (getattr(first, name, None) for name in ("batch_size", "generator"))

    def __iter__(self) -> Iterator[_Marked]:
        for loader in self._combined.flattened:
            signals.shield(loader)
        with signals.blocked():
            batches = map(next, itertools.repeat(iter(self._combined)))  # a second `iter` would start it again
        mode = self._combined._iterator
        mode.iterables = [_Cycled(loader, self._ahead, number) for number, loader in enumerate(mode.iterables)]
        end = object()
        pairs = itertools.pairwise(itertools.chain((batch for batch, _, _ in self._ahead.read(batches)), [end]))
        return (_Marked(batch, following is end) for batch, following in pairs)


class _Cycled:
    """Wraps one of several loaders. Lightning restarts it, with a new shuffle, if it ends before the others."""

    def __init__(self, loader: Any, ahead: ReadAhead, number: int) -> None:
        self._loader, self._ahead, self._number = loader, ahead, number

    def __iter__(self) -> Iterator[Any]:
        self._ahead.keep(f"loader {self._number}")
        with signals.blocked():
            batches: Iterator[Any] = iter(self._loader)
        return batches

    def __len__(self) -> int:
        return len(self._loader)


def _trial(job: Job) -> str:
    """Return a suffix that identifies this trial of a Hydra sweep by its overrides, or "" outside a sweep.

    Also warn if Hydra's output folder would change at each restart.
    """
    hydra = sys.modules.get("hydra.core.hydra_config")
    if not hydra or not hydra.HydraConfig.initialized():
        return ""
    config = hydra.HydraConfig.get()
    sweep = config.mode.name == "MULTIRUN"
    key, folder = ("sweep", config.sweep) if sweep else ("run", config.run)
    if job.run_dir and "${now:" in str(folder._get_node("dir")):
        advice = f"set hydra.{key}.dir to ${{oc.env:PERDURE_RUN_DIR}}/hydra"
        job._link.emit(Notice(f"Hydra makes a new folder at each restart; to keep one, {advice}"))
    overrides = os.fsencode(" ".join(sorted(config.overrides.task)))
    return f"-trial-{xxhash.xxh32_hexdigest(overrides)}" if sweep else ""
