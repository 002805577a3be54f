"""Summing a step's gradients the usual way: DDP or FSDP2 averages them, once, with each rank's last micro-batch."""

from collections.abc import Generator, Sequence

import torch
import torch.distributed as dist

from perdure.engine.accumulation.survey import Survey
from perdure.engine.cut import Cut
from perdure.engine.group import Group


class PlainSum:
    needs_no_gradients = False

    def __init__(self, survey: Survey, group: Group, data_group: dist.ProcessGroup | None) -> None:
        self.divisor = dist.get_world_size(data_group)
        self._survey = survey
        self._group = group
        self._data_group = data_group

    def around_each(self, cut: Cut, numbers: Sequence[int | None]) -> Generator[None]:
        try:
            for turn in range(len(numbers)):
                self._survey.let_wrappers_reduce(turn == len(numbers) - 1)
                yield
        finally:
            self._survey.let_wrappers_reduce(True)
        if self.divisor > 1 and self._survey.loose:
            self._average(self._survey.loose)

    def _average(self, parameters: Sequence[torch.Tensor]) -> None:
        used = self._group.maximum([parameter.grad is not None for parameter in parameters])
        under_way = []
        for parameter, on_some_rank in zip(parameters, used, strict=True):
            if on_some_rank:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad /= self.divisor
                under_way.append(dist.all_reduce(parameter.grad, group=self._data_group, async_op=True))
        for reduction in under_way:
            reduction.wait()
