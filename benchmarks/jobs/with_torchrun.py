"""The same job as torchrun's users write it. It saves every step, so that it too loses only one."""

import itertools
import os

import torch
import torch.distributed as dist
import toy
from torch.nn.functional import cross_entropy

dist.init_process_group("gloo")
model, optimizer = toy.model_and_optimizer()
first = 0
if os.path.exists("saved.pt"):
    saved = torch.load("saved.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["step"]

for step in itertools.count(first):
    x, y = toy.batch(dist.get_world_size())
    optimizer.zero_grad()
    cross_entropy(model(x), y).backward()
    optimizer.step()
    toy.finished_step(step)
    if dist.get_rank() == 0 and os.environ.get("SAVES") != "never":
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}, "saving.pt")
        os.replace("saving.pt", "saved.pt")
