"""`accumulating.py plain|exact MODEL MICRO_BATCHES STEPS` writes its median step and its peak memory to `result`."""

import json
import resource
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import perdure

MICRO_BATCH = 8
mode, kind, micro_batches, steps = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def build() -> tuple[nn.Module, tuple[int, ...]]:
    """The model and the shape of a sample."""
    if kind == "convnet":
        blocks = block(3, 64), block(64, 128), block(128, 256)
        return nn.Sequential(*blocks, nn.Flatten(), nn.Dropout(), nn.Linear(4096, 10)), (3, 32, 32)
    if kind == "transformer":
        return nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4))), (32, 128)
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16))), (1024,)


job = perdure.init(exact=mode == "exact")
bare, shape = build()
model = DistributedDataParallel(bare)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
job.track(model=model, optimizer=optimizer)
batch_size = micro_batches * MICRO_BATCH
samples = torch.randn(batch_size, *shape).expand(steps, -1, *shape).flatten(0, 1)

ends = [time.perf_counter()]
for step in job.accumulated_steps(perdure.Loader(samples, batch_size), MICRO_BATCH):
    optimizer.zero_grad()
    for x in step:
        job.backward(model(x).square().mean())
    optimizer.step()
    ends.append(time.perf_counter())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

if job.rank == 0:
    median = statistics.median(later - earlier for earlier, later in pairwise(ends))
    gradient = sum(parameter.nbytes for parameter in model.parameters())
    Path("result").write_text(json.dumps({"step": median, "peak": peak, "gradient": gradient}))
