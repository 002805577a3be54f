"""`perdure.HuggingFaceCallback`: the steps of a `transformers.Trainer`, inside the loops of a `Job`.

That trainer resumes only from a folder of its own, and its callbacks cannot say where to go on. So this one takes over
its loop over epochs and its fetching of batches, and leans on the names of a few of its methods.
"""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from transformers import TrainerCallback

from perdure.engine import signals
from perdure.engine.adapters.base import Bookkeeping
from perdure.engine.caps import Caps
from perdure.engine.feeds import length_of
from perdure.engine.job import init
from perdure.engine.naming import suffixes
from perdure.errors import UsageError

_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "current_flos")

_suffixes = suffixes()


class HuggingFaceCallback(TrainerCallback):  # type: ignore[misc]
    """Use it as `trainer.add_callback(perdure.HuggingFaceCallback(trainer))`."""

    def __init__(self, trainer: Any) -> None:
        if not hasattr(trainer, "_run_epoch"):
            raise UsageError(
                "this version of transformers is not one that perdure knows; install perdure[transformers]"
            )
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise UsageError("perdure takes Hugging Face's Trainer with DDP or one device, not DeepSpeed or FSDP")
        self._job = job = init()
        self._trainer = trainer
        self._run_epoch, trainer._run_epoch = trainer._run_epoch, self._run_all_epochs
        self._batch_samples = trainer.get_batch_samples
        self._backward, trainer.accelerator.backward = trainer.accelerator.backward, self._checked_backward
        trainer._load_rng_state = lambda _: None
        trainer.get_resumed_dataloader = lambda loader, _: loader
        trainer.args.eval_on_start &= not job.resumed

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        """Speeds are left out: they would count only the time since the last restart."""
        numbers = {name: value for name, value in logs.items() if isinstance(value, int | float)}
        timings = ("_runtime", "_per_second", "train_loss")
        self._job.log(**{name: value for name, value in numbers.items() if not name.endswith(timings)})

    def _run_all_epochs(self, *, train_dataloader: Any, resume_from_checkpoint: Any, **arguments: Any) -> None:
        job, trainer = self._job, self._trainer
        if resume_from_checkpoint is not None:
            raise UsageError("perdure resumes by itself: drop resume_from_checkpoint, and see --resume-from")
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        size, state, suffix = trainer.args.gradient_accumulation_steps, trainer.state, next(_suffixes)
        windows = _Windows(train_dataloader, size, trainer.args.train_batch_size)
        parts = {"model": trainer.model_wrapped, "optimizer": optimizer, "scheduler": trainer.lr_scheduler}
        parts |= {
            "scaler": trainer.accelerator.scaler,
            "transformers": _State(trainer, job.world_size, windows.batch_size),
        }
        job.track(**{name + suffix: part for name, part in parts.items() if part is not None})

        def finished() -> bool:
            return bool(trainer.control.should_training_stop or state.global_step >= state.max_steps)

        caps = Caps(None, state.max_steps, arguments["num_update_steps_per_epoch"], finished)
        for number, epoch in enumerate(job._loops.epochs(caps, "train" + suffix)):
            if number:  # the trainer has begun the first itself
                trainer.control = trainer.callback_handler.on_epoch_begin(trainer.args, state, trainer.control)
            steps: Any = iter(job.steps(windows))
            # A step's boundary falls where the next one's batches are fetched.
            trainer.get_batch_samples = lambda _, *rest, steps=steps: self._batch_samples(iter(next(steps, [])), *rest)
            place = {
                "epoch": epoch,
                "epochs_trained": epoch,
                "steps_trained_in_current_epoch": job.step_in_epoch * size,
            }
            self._run_epoch(train_dataloader=(), resume_from_checkpoint="", **arguments | place)
            if state.global_step == state.max_steps and (state.epoch % 1 or length_of(train_dataloader) is None):
                next(steps, None)  # the epoch stays open, in case max_steps is raised
            steps.close()
        trainer.control.should_training_stop = True

    def _checked_backward(self, loss: torch.Tensor, **options: Any) -> None:
        self._job._boundaries.inspector.numbers.see_loss(loss.detach())
        self._backward(loss, **options)


class _Windows:
    """The batches of one optimizer step at a time."""

    def __init__(self, loader: Any, size: int, batch_size: int) -> None:
        self.dataset = loader.dataset
        self.batch_size = batch_size * size
        self._loader = loader
        self._size = size

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[Any]]:
        signals.shield(getattr(self._loader, "base_dataloader", None))
        batches = iter(self._loader)
        with signals.blocked():  # its workers start with the first batch
            window = list(islice(batches, self._size))
        while window:
            yield window
            window = list(islice(batches, self._size))


class _State(Bookkeeping):
    def __init__(self, trainer: Any, world_size: int, batch_size: int) -> None:
        self._trainer = trainer
        self._sizes = [world_size, batch_size]
        self._history = 0, "[]"  # it only grows, so it is encoded again only when it has

    def state_dict(self) -> dict[str, Any]:
        trainer, state = self._trainer, vars(self._trainer.state)
        if self._history[0] != len(state["log_history"]):
            self._history = len(state["log_history"]), json.dumps(state["log_history"])
        kept = ("epoch", "global_step", "num_input_tokens_seen", "total_flos")
        return {
            "sizes": self._sizes,
            "state": {name: value for name, value in state.items() if name in kept or name.startswith("best_")},
            "history": self._history[1],
            "loss": trainer._tr_loss,
            "sums": {name: getattr(trainer, name) for name in _SUMS},
            "stopped_early": trainer.control.should_training_stop and state["global_step"] < state["max_steps"],
            "callbacks": {key: callback.state()["attributes"] for key, callback in self._callbacks().items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        if saved["sizes"] != self._sizes:
            then, now = (f"{ranks} x {each:,}" for ranks, each in (saved["sizes"], self._sizes))
            raise UsageError(f"Hugging Face's Trainer cannot go from a global batch of {then} to one of {now}")
        vars(trainer.state).update(saved["state"], log_history=json.loads(saved["history"]))
        vars(trainer).update(saved["sums"])
        trainer._tr_loss.copy_(saved["loss"])
        trainer.control.should_training_stop = saved["stopped_early"]
        for key, callback in self._callbacks().items():
            vars(callback).update(saved["callbacks"].get(key, {}))

    def _callbacks(self) -> dict[str, Any]:
        callbacks = [each for each in self._trainer.callback_handler.callbacks if hasattr(each, "from_state")]
        return {f"{type(callback).__name__} {number}": callback for number, callback in enumerate(callbacks)}
