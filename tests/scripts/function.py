"""`function.py` runs the function and arguments that are pickled in `call`, as the `forked` fixture would."""

import pickle
from pathlib import Path

import torch

import perdure
from perdure import faults
from tests.support.launch import wait_for


def point_that_all_reach(name, step, point=faults.point):
    """Hold a fault back until every rank has its share of the last snapshot. A late rank would cost one more step."""
    if any((fault.at, fault.step) == (name, step) for fault in faults._planted().faults):
        Path(f"reached-{name}-{step}-{job.rank}").touch()
        wait_for(lambda: len([*Path().glob(f"reached-{name}-{step}-*")]) >= job.world_size)
    point(name, step)


faults.point = point_that_all_reach
function, arguments = pickle.loads(Path("call").read_bytes())
job = perdure.init()
torch.manual_seed(job.rank)
Path(f"result-{job.rank}").write_bytes(pickle.dumps(function(job, **arguments)))
