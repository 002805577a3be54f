"""What SLURM's variables say of a job, for the flags that are not given."""

import re
from collections.abc import Mapping
from typing import Any

_FIRST_NAME = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")


def defaults(variables: Mapping[str, str], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Only in a step of `srun` that has one task on each host. Otherwise the tasks may well be separate jobs."""
    hosts, gpus = variables.get("SLURM_STEP_NUM_NODES", ""), variables.get("SLURM_GPUS_ON_NODE", "")
    if not hosts.isdecimal() or variables.get("SLURM_STEP_NUM_TASKS") != hosts:
        return {}
    found: dict[str, Any] = {"nproc_per_node": gpus} if gpus.isdecimal() and int(gpus) else {}
    if hosts == "1" or chosen.get("standalone") or chosen.get("nnodes") in ("1", "1:1"):
        return found
    return found | {
        "nnodes": hosts,
        "node_rank": int(variables.get("SLURM_NODEID", 0)),
        "master_addr": first_host(variables.get("SLURM_STEP_NODELIST", "")),
        # Jobs may share a host. This is below the ports that the kernel hands out, and the routes' own.
        "master_port": 20000 + int(variables.get("SLURM_JOB_ID", 0)) % 9000,
    }


def first_host(hosts: str) -> str:
    """Of a list such as `gpu-[08-11,15],login`."""
    first = _FIRST_NAME.match(hosts)
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", first[0]) if first else "127.0.0.1"
