"""Detecting NaN and Inf in losses, gradients and weights, and deciding on which rank they began."""

import enum
import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from perdure.engine.tracking.tracked import Tracked
from perdure.engine.tracking.trained_tensors import TrainedTensor
from perdure.monitoring.log_lines import plural
from perdure.state.findings import Checks, Finding
from perdure.state.format.shards import is_finite
from perdure.state.snapshots.readback import is_capturing, read_back

_log = logging.getLogger(__name__)


class Kind(enum.IntEnum):
    """Where a NaN or Inf was seen. Earlier kinds are nearer the cause: one rank's gradient reaches all weights."""

    LOSS = enum.auto()
    GRADIENT = enum.auto()
    WEIGHTS = enum.auto()
    SNAPSHOT = enum.auto()


class Evidence(NamedTuple):
    """One rank's first sign of a NaN or Inf. `what` and `samples` describe it and the batch, for the message."""

    kind: int
    step: int
    what: str
    samples: str = ""


@dataclass
class _Loss:
    """A loss that has not been checked yet."""

    step: int
    value: torch.Tensor  # a copy on the CPU, valid once the event `arrived` has completed
    arrived: Any = None
    applied: bool | None = None  # whether an optimizer updated the weights in its step; None until that has ended
    by_all: bool = False  # whether all optimizers did; if not, the loss may belong to one that a GradScaler skipped


class NonFiniteCheck:
    """Collects this rank's evidence of NaN and Inf.

    A non-finite loss or gradient is a fault only once an optimizer has applied it, because a GradScaler overflows
    routinely and then skips the step. In strict steps, up to `Checks.strict_until`, every gradient and weight is
    checked too, whatever that costs.
    """

    def __init__(self, tracked: Tracked, checks: Checks) -> None:
        self._tracked = tracked
        self._checks = checks
        self._on = checks.on_bad_numbers != "ignore"
        self._step = tracked.position.step  # the newest step that has begun
        self._samples: Callable[[], str] = str
        self._losses: deque[_Loss] = deque()
        self._suspect: Evidence | None = None
        self._window_closed = False  # an optimizer has consumed the accumulated gradients that include the suspect
        self._hooks: dict[torch.Tensor, Any] = {}

    @property
    def _strict(self) -> bool:
        return self._step <= self._checks.strict_until

    def skips(self, step: int) -> bool:
        """Whether the batch of `step` is to be skipped: it gave NaN or Inf before, or a roll-back says so."""
        return self._checks.skips(step)

    def begin_step(self, step: int, samples: Callable[[], str]) -> None:
        """Call this before each step. `samples` describes the step's batch, should a message need that."""
        self._step, self._samples = step, samples
        if self._on:
            self._tracked.trained.find_masks()
        if self._strict:
            self._hook_gradients()
        else:
            self.remove_hooks()

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def see_loss(self, value: torch.Tensor) -> None:
        """Queue a loss to be checked at a boundary."""
        if not self._on or value.numel() != 1 or is_capturing():
            return
        if self._strict:
            self._hook_gradients()  # FSDP2 creates its unsharded parameters in the first forward pass
        if value.is_cpu or self._strict:
            self._losses.append(_Loss(self._step, value.to("cpu", copy=True)))
        else:  # do not wait for the accelerator: read the copy at a later boundary
            self._losses.append(_Loss(self._step, *read_back(value.clone())))

    def evidence(self, final: bool) -> Evidence | None:
        """Return evidence of a fault, if any. Call it at each boundary. Only with `final` does it wait for a GPU."""
        gradients = self._tracked.gradients
        for loss in self._losses:
            if loss.applied is None:
                loss.applied, loss.by_all = gradients.applied, gradients.applied_by_all
        while self._losses and (final or not self._losses[0].arrived or self._losses[0].arrived.query()):
            if self._is_fault(self._losses.popleft()):
                return self._suspect
        return self.audit() if self._strict else None

    def audit(self) -> Evidence | None:
        """Check every weight and all optimizer state, however long that takes."""
        for name, tensor, _ in self._guarded():
            if not is_finite(tensor):
                return self._suspect or self._evidence(Kind.WEIGHTS, self._step, f"had non-finite values in {name}")
        return None

    def guarded_ids(self) -> set[int]:
        """Return the ids of the tensors that must stay finite."""
        return {id(weight.tensor) for weight in self._guarded()}

    def _guarded(self) -> list[TrainedTensor]:
        return list(self._tracked.trained.guarded()) if self._on else []

    def _is_fault(self, loss: _Loss) -> bool:
        if loss.arrived:
            loss.arrived.synchronize()
        if self._window_closed and self._suspect and self._suspect.step < loss.step and math.isfinite(loss.value):
            self._suspect = None
            _log.debug("the loss of step %d is finite, so the earlier NaN or Inf is dismissed", loss.step)
        self._window_closed = bool(loss.applied)
        if math.isfinite(loss.value):
            return False
        _log.debug("non-finite loss in step %d; applied: %s, by all: %s", loss.step, loss.applied, loss.by_all)
        if not self._suspect or self._suspect.step == loss.step:
            self._suspect = self._evidence(Kind.LOSS, loss.step, f"had a loss of {float(loss.value)}")
        return bool(loss.applied) and (loss.by_all or self.audit() is not None)

    def _hook_gradients(self) -> None:
        """Register hooks that see this rank's own gradients, before they are averaged."""
        unsharded = self._tracked.gradients.unsharded_parameters()
        for name, tensor, _ in self._guarded():
            if (seen := unsharded.get(tensor, tensor)).requires_grad and seen not in self._hooks:
                self._hooks[seen] = seen.register_hook(partial(self._see_gradient, name))

    def _see_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if not self._suspect and gradient is not None and not is_finite(gradient):
            self._suspect = self._evidence(Kind.GRADIENT, self._step, f"had a non-finite gradient for {name}")

    def _evidence(self, kind: Kind, step: int, what: str) -> Evidence:
        return Evidence(kind, step, what, self._samples() if step == self._step else "")


def find_origin(by_rank: Sequence[Evidence | None]) -> Finding:
    """Blame the rank whose evidence is earliest, by step and then by kind. Evidence from a snapshot ranks last."""
    found = {rank: evidence for rank, evidence in enumerate(by_rank) if evidence}
    rank = min(found, key=lambda rank: (found[rank].kind == Kind.SNAPSHOT, found[rank].step, found[rank].kind))
    first = found[rank]
    alike = sum(evidence[:2] == first[:2] for evidence in found.values()) - 1
    others = f"so had {plural(alike, 'other rank')}" if alike else ""
    good_until = min(evidence.step for evidence in found.values())
    return Finding("numbers", rank, first.what, first.step, good_until, others, first.samples)
