from pathlib import Path

import torch
import toy
from torch.distributed.fsdp import fully_shard

import perdure

job = perdure.init()
model = fully_shard(torch.nn.Linear(1000, 1000, bias=False))
optimizer = torch.optim.AdamW(model.parameters())
job.track(model=model, optimizer=optimizer)
Path("size").write_text(str(3 * model.weight.to_local().nbytes))

for x in job.steps([torch.ones(1, 1000)], total=10**9):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
    toy.finished_step()
