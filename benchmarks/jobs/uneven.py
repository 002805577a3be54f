"""A healthy job that does all it can to look hung: uneven steps, long validations, a compiler and slow samples."""

import random
import subprocess
import sys
import time

import torch
import toy
from torch.nn.functional import cross_entropy

import perdure

hang_timeout, seconds = map(float, sys.argv[1:])
COMPILER = f"import time\nuntil = time.time() + {3 * hang_timeout}\nwhile time.time() < until: pass"


def work(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        torch.ones(100, 100).sum()


def validate(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        with torch.no_grad():
            model.module(toy.DATA.tensors[0])


def collate(samples):
    work(random.expovariate(100))
    return torch.utils.data.default_collate(samples)


job = perdure.init()
began, dice = time.monotonic(), random.Random(job.rank)
model, optimizer = toy.model_and_optimizer()
job.track(model=model, optimizer=optimizer)
loader = perdure.Loader(toy.DATA, toy.GLOBAL_BATCH, shuffle=True, collate_fn=collate, num_workers=1)

for epoch in job.epochs(10**6):
    for x, y in job.steps(loader):
        work(2 * hang_timeout if dice.random() < 0.003 else dice.lognormvariate(-3, 1))
        optimizer.zero_grad()
        job.backward(cross_entropy(model(x), y))
        optimizer.step()
        if job.rank == 0 and job.step % 300 == 150:  # inside a step, undeclared, and past that step's deadline
            validate(12 * hang_timeout)
        if time.monotonic() - began > seconds:
            job.stop()
    if job.rank == epoch % job.world_size:
        if epoch % 2:
            subprocess.run([sys.executable, "-c", COMPILER], check=True)
        else:
            with job.phase("validation", timeout=100 * hang_timeout):
                validate(6 * hang_timeout)
