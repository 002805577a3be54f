"""A job whose weights count how often each sample was trained on in each epoch. It runs until `enough` exists."""

import json
import os
import secrets
import time
from pathlib import Path

import torch
from faults import daemon, point
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import perdure

EPOCHS, SAMPLES, BATCH = 2000, 30, 6


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = nn.Parameter(torch.zeros(EPOCHS, SAMPLES))

    def forward(self, epoch, samples):
        return -self.counts[epoch, samples].mean()


def publish(name, value):
    scratch = Path(f"scratch-{secrets.token_hex(8)}")
    scratch.write_text(json.dumps(value))
    scratch.replace(name)


job = perdure.init()
model = DistributedDataParallel(Tally())
optimizer = torch.optim.SGD(model.parameters(), lr=BATCH)
loader = perdure.Loader(range(SAMPLES), global_batch_size=BATCH, shuffle=True)
of_rank_0 = {"steps": 0}
job.track(model=model, optimizer=optimizer, of_rank_0=of_rank_0)
place = f"place-{daemon().pid}"
while Path("hold-start").exists():
    Path(f"held-{job.rank}").touch()
    time.sleep(0.01)

for epoch in job.epochs(EPOCHS):
    for samples in job.steps(loader):
        point("step", job.step)
        assert not os.path.exists(os.environ.get("FAILS_WHILE", ""))
        optimizer.zero_grad()
        job.backward(model(epoch, samples))
        optimizer.step()
        of_rank_0["steps"] += job.rank == 0
        job.log(first_sample=samples[0])
        with open(f"steps-{job.rank}", "a") as trained:
            print(job.step, file=trained)
        publish(place, {"rank": job.rank, "world_size": job.world_size, "step": job.step})
        time.sleep(0.05 + float(os.environ.get("SLOWNESS", 0)))
    if Path("enough").exists():
        job.stop()

if job.rank == 0:
    counts = model.module.counts.detach()[: job.step * BATCH // SAMPLES]
    assert model.module.counts.sum().round() == job.step * BATCH and of_rank_0["steps"] == job.step
    publish("tally", counts.round(decimals=3).tolist())
