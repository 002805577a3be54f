"""The resume check: it compares readings from a redone step with the first attempt's, and reports a difference once.

A reading holds digests of the data, the learning rates and the RNGs. One is taken at the start of each step, one at its
first forward pass, and one at its end.
"""

import logging
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch

from perdure.engine.accumulation.micro_batches import MicroBatches
from perdure.engine.checks.resume_check import samples
from perdure.engine.checks.resume_check.first_call import FirstCall
from perdure.engine.checks.resume_check.samples import Sample, digest_of
from perdure.engine.checks.resume_check.step_log import StepLog
from perdure.engine.checks.tracer import Tracer
from perdure.engine.distributed.group import Group
from perdure.engine.tracking import adapters, rng
from perdure.engine.tracking.tracked import Tracked
from perdure.events import Emit, ResumeDiverged
from perdure.ipc import step_readings
from perdure.ipc.step_readings import Divergence, Moment, Reading
from perdure.monitoring.log_lines import plural

_log = logging.getLogger(__name__)


@dataclass
class _Attempt:
    """The readings of one step in this process. `place` is a digest of its loop, epoch and pass over the data."""

    step: int
    place: int
    readings: dict[int, Reading] = field(default_factory=dict)
    in_transit: dict[int, Sample] = field(default_factory=dict)  # samples still being copied from an accelerator


class ResumeCheck:
    """Takes and compares this rank's readings. It does nothing without a daemon, which keeps the earlier ones."""

    def __init__(self, group: Group, emit: Emit, tracked: Tracked, tracer: Tracer | None) -> None:
        self._group = group
        self._emit = emit
        self._tracked = tracked
        self._tracer = tracer
        self._step_log = StepLog.from_daemon(tracked.position.step)
        self._first_call = FirstCall(self._see_inputs, self._collect)
        self._attempts: deque[_Attempt] = deque()  # until they are compared
        self._optimizers: list[torch.optim.Optimizer] = []  # in the step under way
        self._optimizers_digest = 0
        self._found: Divergence | None = None

    @contextmanager
    def step(self, batch: Any) -> Iterator[None]:
        """Take the readings of one step. Enter it around the step's body."""
        if not self._step_log:
            yield
            return
        position, objects = self._tracked.position, self._tracked.objects
        loop = position.loops[position.loop or ""]
        modules = {name: it.target for name, it in objects.items() if isinstance(it, adapters.Module)}
        optimizers = sorted((name, it.target) for name, it in objects.items() if isinstance(it, adapters.Optimizer))
        self._optimizers = [optimizer for _, optimizer in optimizers]
        self._optimizers_digest = _digest([(name, len(optimizer.param_groups)) for name, optimizer in optimizers])
        self._attempts.append(_Attempt(position.step, _digest((position.loop, loop.epoch, loop.open_pass))))
        self._read(Moment.START, Sample(batch._fetch(0).data if isinstance(batch, MicroBatches) else batch))
        self._first_call.watch(modules)
        try:
            yield
            self._read(Moment.END)
        finally:
            self._first_call.stop()
            self._optimizers = []  # the script may be about to free one

    def found_difference(self) -> bool:
        """Whether a redone step differed on this rank, which then votes for a `report`. Call it at each boundary."""
        self._collect()
        while self._step_log and self._attempts and not self._attempts[0].in_transit:
            attempt = self._attempts.popleft()
            if not self._found and (first := self._step_log.first_attempt(attempt.step, attempt.place)):
                self._found = step_readings.compare(first, attempt.readings)
                _log.debug("step %d was redone; difference from its first attempt: %s", attempt.step, self._found)
        return self._found is not None

    def report(self) -> None:
        """Report the earliest difference, and forget the first attempts: later steps would differ too. Collective."""
        found = {rank: Divergence(*it) for rank, it in enumerate(self._group.gather(self._found)) if it}
        rank = min(found, key=lambda rank: found[rank].step)
        step, differed, description, cause = found[rank]
        ranks = f"rank {rank}" + (f" and {plural(len(found) - 1, 'other')}" if len(found) > 1 else "")
        summary = (
            f"the resume is not exact: on {ranks}, step {step:,} was redone with {description}; "
            f"the likely cause is that {cause}"
        )
        self._emit(ResumeDiverged(step, rank, differed, summary))
        self.forget_first_attempts()

    def forget_first_attempts(self) -> None:
        """Compare no more with the steps so far, since those that are redone are known to differ."""
        self._found = None
        if self._step_log:
            self._step_log.clear()

    def close(self) -> None:
        """Release the step log's descriptor now. This object is in a cycle, which is collected only much later."""
        self._step_log = None

    def _see_inputs(self, module: str, arguments: Any) -> None:
        self._read(Moment.FORWARD, Sample(arguments), _digest(module))

    def _read(self, moment: Moment, sample: Sample | None = None, module: int = 0) -> None:
        attempt, device = self._attempts[-1], self._group.device
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        rates = [float(group["lr"]) for group in groups if _is_on_host(group.get("lr"))]
        if sample and sample.in_transit:
            attempt.in_transit[moment], sample = sample, None
        reading = Reading(
            step=attempt.step,
            moment=int(moment),
            first_rate=rates[0] if rates else 0.0,
            place=attempt.place,
            data=sample.digest() if sample else 0,
            module=module,
            optimizers=self._optimizers_digest,
            rates=digest_of(array("d", rates).tobytes()),
            python_rng=samples.python_rng() if moment != Moment.END else 0,
            numpy_rng=samples.numpy_rng(),
            torch_rng=samples.torch_rng(rng.CPU),
            device_rng=samples.torch_rng(device) if device != rng.CPU else 0,
        )
        self._keep(attempt, reading)

    def _collect(self) -> None:
        """Complete the readings whose samples have arrived from an accelerator by now."""
        for attempt in self._attempts:
            for moment in [moment for moment, sample in attempt.in_transit.items() if sample.has_arrived()]:
                self._keep(attempt, attempt.readings[moment]._replace(data=attempt.in_transit.pop(moment).digest()))

    def _keep(self, attempt: _Attempt, reading: Reading) -> None:
        assert self._step_log
        attempt.readings[reading.moment] = reading
        if not self._group.failures.pending:  # the rest of such a step is computed from made-up values
            self._step_log.add(reading)
        if self._tracer:
            self._tracer.see_reading(reading)


def _digest(names: Any) -> int:
    return digest_of(repr(names).encode())


def _is_on_host(rate: Any) -> bool:
    """Whether a learning rate can be read without waiting for an accelerator."""
    return isinstance(rate, (float, Real)) or (isinstance(rate, torch.Tensor) and rate.is_cpu and rate.numel() == 1)
