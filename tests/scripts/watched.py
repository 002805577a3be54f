"""A job to look at. Files in its folder make it fail, stall or finish, and `STEPS` and `PAUSE` set its length."""

import math
import os
import time
from pathlib import Path

import torch

import perdure

job = perdure.init()
while Path("hold-start").exists():
    Path("held").touch()
    time.sleep(0.01)
model = torch.nn.Linear(2, 1)
best = job.best(mode="max")
job.track(model=perdure.PerRank(model))

for epoch in job.epochs(total=int(os.environ.get("STEPS", 10**6))):
    for _ in job.steps(total=5):
        step = job.step + 1
        job.log(loss=math.nan if 20 <= step < 30 else 1 / step, tokens=step * 1_234_567)
        if Path("broken").exists():
            raise ValueError("it is broken")
        if job.rank == job.world_size - 1 and Path("fail").exists():
            Path("fail").unlink()
            raise ValueError("it has failed once")
        while job.rank == job.world_size - 1 and Path("hold").exists():
            time.sleep(0.01)
        time.sleep(float(os.environ.get("PAUSE", 0.02)))
    best.update(min(epoch, 5))
    if Path("enough").exists():
        job.stop()
