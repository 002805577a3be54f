"""Checks of the host itself: its software, devices and memory."""

import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

from perdure import gpus
from perdure.daemon.health.hardware import Devices, Unfit, run_health_check
from perdure.doctor.results import Result, failed, ok, skipped, warning
from perdure.monitoring.log_lines import plural
from perdure.state.sizes import size
from perdure.state.snapshots.memory import free_memory
from perdure.state.snapshots.records import FEWEST_SLOTS, SLOTS

_LEAST_SHARED_MEMORY = 1 << 30
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def versions() -> Iterator[Result]:
    cuda = f" for CUDA {torch.version.cuda}" if torch.version.cuda else ""
    yield ok(
        f"perdure {metadata.version('perdure')}, Python {platform.python_version()}, torch {torch.__version__}{cuda}"
    )
    for requirement in metadata.requires("perdure") or ():
        if match := re.fullmatch(r"([\w.-]+)(?:>=([\d.]+))?", requirement):  # those of extras do not match
            yield from _requirement(match[1], match[2] or "0")
    if not dist.is_gloo_available():
        yield failed("this torch was built without gloo", "install one of PyTorch's own builds")
    if gpus.installed() and not torch.version.cuda:
        yield warning("this host has a GPU, but this torch was built without CUDA", "install a CUDA build of torch")


def _requirement(name: str, oldest: str) -> Iterator[Result]:
    def numbers(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", version)]

    advice = f"pip install --upgrade {name}"
    try:
        if numbers(installed := metadata.version(name)) < numbers(oldest):
            yield failed(f"{name} is {installed}, and perdure needs {oldest} or later", advice)
    except metadata.PackageNotFoundError:  # conda and vendors' images install some under other names
        yield warning(f"{name} is not among the installed packages", advice)


async def hardware(devices: Devices, on_gpus: bool) -> list[Result]:
    """The checks that a daemon makes of its GPUs before it takes part. Without a GPU, they test the CPU and gloo."""
    results = []
    try:
        await devices.test()
        names = ", ".join(sorted({each.name for each in devices.found}))
        what = f"{plural(len(devices.found), 'GPU')} ({names})" if on_gpus else "the CPU, as there is no GPU to use"
        results.append(ok(f"products of matrices and an all-reduce are right on {what}"))
        if on_gpus and (notice := await devices.watch()):
            results.append(warning(notice, "see whether nvidia-smi works here"))
        warnings = await devices.read_errors()
        results += [warning(text, "look for NVRM in dmesg") for text in warnings]
        if devices.nvml and not warnings:
            results.append(ok(f"the driver, {devices.nvml.driver}, reports no ECC error and asks for no repair"))
    except Unfit as unfit:
        results.append(failed(str(unfit), unfit.advice))
    return results


def enough_gpus(found: int, ranks: int) -> Iterator[Result]:
    if 0 < found < ranks:
        text = f"there are {ranks} ranks, but only {plural(found, 'GPU')}"
        yield failed(text, "lower --nproc-per-node, or check CUDA_VISIBLE_DEVICES and nvidia-smi")


async def health_check(command: str | None) -> list[Result]:
    if not command:
        return [skipped("no --health-check is given")]
    try:
        await run_health_check(command)
    except Unfit as unfit:
        return [failed(str(unfit), unfit.advice)]
    return [ok("--health-check exited with 0")]


def memory(state_size: int | None) -> Iterator[Result]:
    free = free_memory()
    if state_size and (needed := FEWEST_SLOTS * state_size) > free:
        text = f"{size(free)} is free, and snapshots of a state of {size(state_size)} take at least {size(needed)}"
        yield failed(text, "give the host or its container more memory, or shard the state over more hosts")
    elif state_size and SLOTS * state_size > free / 2:
        text = f"{size(free)} is free, and by default snapshots take half at most, so fewer than {SLOTS} will be kept"
        yield warning(
            text, f"give --snapshot-memory={size(SLOTS * state_size).replace(' ', '')} if training leaves that free"
        )
    else:
        yield ok(f"{size(free)} is free, which holds the snapshots of a state of up to {size(free / 2 / SLOTS)}")
    try:
        shared = shutil.disk_usage("/dev/shm").free
    except OSError:
        shared = 0
    if shared < _LEAST_SHARED_MEMORY:
        text = f"/dev/shm has {size(shared)} free; snapshots do not use it, but loader workers and NCCL do"
        yield warning(text, "give Docker --shm-size, or mount an emptyDir with `medium: Memory` there")
    if _oom_kills_the_group():
        text = "memory.oom.group is set, so one worker's OOM kill also ends the daemon, and its snapshots are lost"
        yield warning(text, "on Kubernetes 1.32 or later, set singleProcessOOMKill: true in the kubelet's config")


def _oom_kills_the_group() -> bool:
    """Whether this process's cgroup (v2), or one above it, has all its processes killed together."""
    with suppress(OSError):
        for own in re.findall(r"^0::/(.*)", _OWN_CGROUPS.read_text(), re.MULTILINE):
            for group in (Path(own), *Path(own).parents):  # a container may see its own group at the root
                with suppress(OSError):  # the file exists only under cgroup v2's memory controller
                    if (_CGROUPS / group / "memory.oom.group").read_text().strip() == "1":
                        return True
    return False
