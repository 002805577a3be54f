"""Times its own snapshots and restores from outside the library. Each start takes some samples and kills itself."""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import perdure

STARTS, STEPS, WARM_UP = 4, 12, 4
parameters, elements = map(int, sys.argv[1:])
samples = json.loads(Path("samples").read_text()) if Path("samples").exists() else {}


@contextmanager
def timed(name):
    began = time.perf_counter()
    yield
    samples.setdefault(name, []).append(time.perf_counter() - began)


def copy(targets, sources):
    with torch.no_grad():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


model = torch.nn.ParameterList(torch.ones(elements) for _ in range(parameters))
optimizer = torch.optim.AdamW(model.parameters())
job = perdure.init()
with timed("restore" if job.resumed else "ignored"):  # to the first step, so both passes count
    job.track(model=model, optimizer=optimizer)
    steps = iter(job.steps(range(10**6), total=STARTS * STEPS + 1))
    next(steps)

if not job.resumed:
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
tensors = [*model, *(value for state in optimizer.state.values() for value in state.values())]
with timed("bare copy, fresh"):
    buffers = [tensor.detach().clone() for tensor in tensors]
# Two, as there are two slots: the same memory again and again would stay in the cache.
buffers = [buffers, [tensor.clone() for tensor in buffers]]

for number in range(STEPS):
    optimizer.step()
    with timed("bare copy" if number >= WARM_UP else "ignored"):
        copy(buffers[number % 2], tensors)
    with timed("snapshot" if number >= WARM_UP else "ignored"):  # all that happens between two steps
        next(steps)
del buffers

torch.Tensor.pin_memory = lambda tensor: tensor  # the staging cache insists on this, which needs a GPU
state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
for name, cached in (("dcp.async_save", False), ("dcp.async_save, cached", True)):
    writer = dcp.FileSystemWriter("dcp", cache_staged_state_dict=cached, sync_files=False)
    for warm in (False, True):
        with timed(name if warm else "ignored"):
            saving = dcp.async_save(state, storage_writer=writer)
        saving.result()
    shutil.rmtree("dcp")

del samples["ignored"]
Path("samples").write_text(json.dumps(samples))
if job.step < STARTS * STEPS:
    os.kill(os.getpid(), signal.SIGKILL)
for _ in steps:
    pass
