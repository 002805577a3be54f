"""The same job under NVIDIA's in-process restart. The survivors go on from their own memory, as a smaller group."""

import itertools
import os
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
import toy
from nvidia_resiliency_ext import inprocess
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

OFTEN = timedelta(milliseconds=20)
PORT = int(os.environ["MASTER_PORT"])

module = toy.bare_model()
optimizer = torch.optim.AdamW(module.parameters())
done = torch.tensor(0)


def train(size, formation):
    model = DistributedDataParallel(module)
    dist.broadcast(done, 0)
    for step in itertools.count(int(done)):
        x, y = toy.batch(size)
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
        done.fill_(step + 1)
        toy.finished_step(step, formation)


@inprocess.Wrapper(
    store_kwargs={"port": int(os.environ["WRAPPER_PORT"])},
    monitor_thread_interval=OFTEN,
    monitor_process_interval=OFTEN,
    last_call_wait=OFTEN,
)
def main(call: inprocess.CallWrapper = None):
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group("gloo", store=dist.PrefixStore(str(call.iteration), store), **place)
    # Only now, since the group has to wait for a rank that is still sitting out this timeout.
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=float(os.environ["PATIENCE"])))
    # gloo cannot be aborted. A rank that waits for this one is woken only if all that holds the group is let go.
    with suppress(RuntimeError):
        train(place["world_size"], call.iteration)
    dist.destroy_process_group()
    raise RuntimeError("a peer is gone")


store = dist.TCPStore("127.0.0.1", PORT, is_master=os.environ["RANK"] == "0", wait_for_workers=False)
main()
