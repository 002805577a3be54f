"""Checks the parsed flags against each other, and turns them into the daemon's settings.

The flags themselves are declared in `perdure.cli.own_flags`.
"""

import argparse
import copy
import logging
import os
import shutil
import signal
import sys
import zipfile
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from torch.distributed.elastic.multiprocessing import LogsSpecs
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.launcher import LaunchConfig
from torch.distributed.run import config_from_args

from perdure.daemon.health.limits import Limits
from perdure.daemon.rendezvous.differences import TEXT_OF, abridged
from perdure.daemon.rendezvous.membership import new_host_id
from perdure.daemon.rendezvous.settings import Endpoint, Settings
from perdure.daemon.restart_policy import PATIENCE, Policy
from perdure.daemon.workers import processes
from perdure.errors import UsageError, did_you_mean
from perdure.monitoring import notify
from perdure.run.launch import Launch
from perdure.run.redaction import Redactor
from perdure.state.settings import StateSettings

CHECK_GPUS_VARIABLE = "PERDURE_CHECK_GPUS"
MAX_RANKS = 240  # on one host; each takes a dozen of the daemon's file descriptors
MAX_HOSTS = 100_000
MAX_ID_LENGTH = 200  # --rdzv-id becomes part of folder names and rendezvous keys

_FILES_COMPARED = 8
# Hosts compare these flags, because the host that makes a plan or commits a checkpoint applies its own values to all.
_SAME_ON_ALL_HOSTS = (
    *("checkpoint_dir", "checkpoint_every", "snapshot_every", "keep_last", "keep_every", "resume_from"),
    *("weights_only", "max_restarts", "exclude_after", "on_bad_numbers", "compare_every", "inexact_resume"),
    *("recovery", "on_changed_settings"),
)


class Options:
    """The settings of one `perdure run`. Raises UsageError for flags that are invalid or contradict each other."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self.elastic, self.command = _elastic_config(arguments, os.devnull)
        self.ranks = self.elastic.nproc_per_node
        self.shutdown_timeout: int | None = arguments.shutdown_timeout
        self.state = StateSettings(arguments)
        in_place = arguments.recovery == "in-place"
        self.policy = Policy(arguments.max_restarts, arguments.exclude_after, self.state.checks, in_place)
        timeouts = arguments.hang_timeout, arguments.step_timeout, arguments.startup_timeout
        self.limits = Limits.of(*timeouts, slowness=arguments.replace_stragglers_after)
        self.health_check: str | None = arguments.health_check
        self.check_gpus = os.environ.get(CHECK_GPUS_VARIABLE) != "0"
        self.run_dir = Path(arguments.run_dir).expanduser() if arguments.run_dir else None
        self.standby: bool = arguments.standby
        # A requeued job gets the same flags again, and would start over at every time limit.
        self.fresh: bool = arguments.fresh and os.environ.get("SLURM_RESTART_COUNT", "0") == "0"
        self.notify = notify.receivers(arguments.notify or [])
        self.http_host: str = arguments.http_host
        self.http_port: int | None = arguments.http_port
        self.rendezvous = _rendezvous(arguments, self.elastic)
        self.rdzv_id: str = arguments.rdzv_id
        self.host_id = new_host_id()
        self.alone = self.rendezvous.backend == "none"
        # Only a single-host job uses these two. With several hosts, each plan gives the address and the port.
        self.master_addr: str = (arguments.local_addr or arguments.master_addr).strip("[]")
        self.master_port: int = (arguments.master_port or 0) if self.alone and not arguments.standalone else 0
        self.stop_signals = _stop_signals(self.elastic.signals_to_handle)
        self.keeps_logs = (arguments.redirects, arguments.tee) != ("0", "0")
        self._check()
        self.script_file = _find_script(arguments, self.command)
        try:
            self.launch = self.describe_launch()
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
        self.why_cold = self._why_cold()
        self.rendezvous.launch = self._to_compare()
        self.notices = list(_ineffective_flags(arguments, self.rendezvous, bool(self.why_cold)))
        if arguments.fresh and not self.fresh:
            self.notices.append("--fresh is ignored, since SLURM has requeued this job")

    def describe_launch(self) -> Launch:
        """The script, its arguments and the digests of its files as they are on disk now."""
        return Launch.describe(self._arguments.training_script, self.script_file, self._arguments.training_script_args)

    def logs_specs(self, default_log_dir: Path) -> LogsSpecs:
        """torchrun's layout of log files. This creates the directory, so call it only once the run will go ahead."""
        folder = str(self._arguments.log_dir or default_log_dir)
        if self.standby:  # a standby's script may change directory before the paths are used
            folder = os.path.abspath(folder)
        specs = _elastic_config(self._arguments, folder)[0].logs_specs
        assert specs
        return specs

    @property
    def lock_name(self) -> str | None:
        """Identifies the job in the run directory's lock, so that only its daemons share it. None for a single host."""
        settings = self.rendezvous
        port = "" if settings.backend == "etcd" else settings.endpoints[0].port
        return None if self.alone else f"{settings.backend} {port} {settings.id}"

    def _to_compare(self) -> dict[str, str]:
        """What should be the same on all hosts, shortened and with secrets masked, for the rendezvous to compare."""
        launch, redact = self.launch, Redactor(self.launch.arguments)
        texts = {"the script": Path(launch.script).name, "the arguments": " ".join(launch.arguments)}
        files = [("the script", launch.script_digest), *launch.config_digests.items()][:_FILES_COMPARED]
        texts |= {abridged(redact(TEXT_OF + name)): digest[:8] for name, digest in files}
        for name in _SAME_ON_ALL_HOSTS:
            if (value := getattr(self._arguments, name)) is not None and value is not False:
                texts[f"--{name.replace('_', '-')}"] = str(value)
        return {name: abridged(redact(text)) for name, text in texts.items() if text}

    def _check(self) -> None:
        if not 1 <= self.ranks <= MAX_RANKS:
            raise UsageError(f"--nproc-per-node must be from 1 to {MAX_RANKS}, not {self.ranks}")
        if self.elastic.max_nodes > MAX_HOSTS:
            raise UsageError(f"--nnodes can be at most {MAX_HOSTS:,}")
        if len(self.elastic.run_id) > MAX_ID_LENGTH:
            raise UsageError(f"--rdzv-id can have at most {MAX_ID_LENGTH} characters")
        if not 0 <= self.master_port <= 65535:
            raise UsageError(f"--master-port must be from 0 to 65535, not {self.master_port}")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if self.elastic.virtual_local_rank and visible is not None and len(visible.split(",")) < self.ranks:
            raise UsageError(f"--virtual-local-rank needs {self.ranks} GPUs, but CUDA_VISIBLE_DEVICES={visible}")

    def _why_cold(self) -> str | None:
        """Why workers cannot be forked with torch already imported, or None if they can."""
        arguments = self._arguments
        if arguments.no_warm_start:
            return "--no-warm-start is set"
        if arguments.no_python and not arguments.run_path:
            return "--no-python runs a program that perdure cannot load ahead"
        if self.command[0] != sys.executable:
            return "PYTHON_EXEC names another interpreter"
        script = Path(arguments.training_script)
        if not arguments.module and (script.is_dir() or script.suffix == ".pyc" or zipfile.is_zipfile(script)):
            return f"{script} is not a source file"
        if self.elastic.numa_options and self.ranks == 1 and "OMP_NUM_THREADS" not in os.environ:
            return "with --numa-binding, torch must count its threads after the binding; set OMP_NUM_THREADS"
        return None


def _elastic_config(arguments: argparse.Namespace, log_dir: str) -> tuple[LaunchConfig, list[str]]:
    """torchrun's config and worker command for these flags, without its change to OMP_NUM_THREADS or its warning."""
    arguments = copy.copy(arguments)
    arguments.log_dir, arguments.max_restarts = log_dir, 0
    threads_were_set = "OMP_NUM_THREADS" in os.environ
    logging.getLogger("torch.distributed.run").setLevel(logging.ERROR)
    try:
        config, program, words = config_from_args(arguments)
    except (ValueError, RuntimeError, AssertionError) as error:
        raise UsageError(_name_the_flag(arguments, error)) from None
    finally:
        if not threads_were_set:
            os.environ.pop("OMP_NUM_THREADS", None)
    return config, [program, *words] if isinstance(program, str) else [sys.executable, "-u", *words]


def _rendezvous(arguments: argparse.Namespace, config: LaunchConfig) -> Settings:
    if arguments.standalone:
        if config.min_nodes > 1:
            raise UsageError(f"--standalone is for one host, and --nnodes is {arguments.nnodes}")
        if arguments.nnodes_multiple > 1:
            raise UsageError(f"--standalone is for one host, and --nnodes-multiple is {arguments.nnodes_multiple}")
        return Settings(RendezvousParameters("c10d", "", "none", 1, 1))
    endpoint = arguments.rdzv_endpoint
    if config.rdzv_backend == "static" and not endpoint and config.max_nodes > 1:
        endpoint = str(Endpoint(arguments.master_addr.strip("[]"), arguments.master_port or 29500))
    parameters = RendezvousParameters(
        config.rdzv_backend or "static", endpoint, config.run_id, config.min_nodes, config.max_nodes, config.local_addr
    )
    parameters.config = config.rdzv_configs
    return Settings(parameters, arguments.nnodes_multiple)


def _name_the_flag(arguments: argparse.Namespace, error: Exception) -> str:
    """A message for torch's `error` that names the flag at fault, which torch's own seldom does."""
    if not all(part.isdecimal() and len(part) < 20 and int(part) for part in arguments.nnodes.split(":")):
        return f"--nnodes is a number of hosts or MIN:MAX, not {arguments.nnodes!r}"
    if "nproc_per_node" in str(error):
        return f"--nproc-per-node is a number, auto, cpu or gpu, not {arguments.nproc_per_node!r}"
    if "does not match" in str(error):
        return f"--redirects and --tee take 0 to 3, or a list such as 0:1,1:3: {error}"
    return str(error)


def _stop_signals(names: str) -> set[int]:
    signals = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}
    catchable = signal.Signals.__members__.keys() - {"SIGKILL", "SIGSTOP"}
    for name in filter(None, map(str.strip, names.split(","))):
        if name not in catchable:
            raise UsageError(f"--signals-to-handle: cannot handle {name}{did_you_mean(name, sorted(catchable))}")
        signals.add(signal.Signals[name])
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        signals.discard(signal.SIGHUP)
    return {*signals, *processes.terminating_signals()}  # unhandled, these would kill the daemon before it saves


def _find_script(arguments: argparse.Namespace, command: list[str]) -> Path | None:
    """The file whose text identifies the run, if there is one."""
    name = arguments.training_script
    if not (program := shutil.which(command[0])):
        raise UsageError(f"{command[0]} is not a program that can be run")
    if arguments.no_python and not arguments.run_path:
        with open(program, "rb") as file:  # upgrading bash is not an edit of the job
            return Path(program) if file.read(2) == b"#!" else None
    if arguments.module and not arguments.run_path:
        return _find_module(name) if command[0] == sys.executable else None
    if not os.path.exists(name):
        beside = [str(path) for path in Path(name).parent.glob("*.py")] if len(name) < 255 else []
        raise UsageError(f"the script {name} does not exist{did_you_mean(name, beside)}")
    return Path(name) if os.path.isfile(name) else None


def _find_module(name: str) -> Path | None:
    """The file that `python -m name` runs. Its packages are not imported: that would run user code in the daemon."""
    top, *rest = name.split(".")
    spec = top and (PathFinder.find_spec(top, [os.getcwd()]) or find_spec(top))
    for part in (*rest, "__main__"):
        if not spec or (part == "__main__" and spec.submodule_search_locations is None):
            break
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if not spec:
        raise UsageError(f"there is no module {name} that can be run")
    return Path(spec.origin) if spec.origin and os.path.isfile(spec.origin) else None


def _ineffective_flags(arguments: argparse.Namespace, rendezvous: Settings, cold: bool) -> Iterator[str]:
    """A notice for each flag that was given but has no effect on this launch.

    Flags whose effect depends on stored state, such as `--resume-from`, are reported where that state is read.
    """
    one_host = rendezvous.max_hosts == 1
    no_rendezvous = rendezvous.backend == "none"
    for flag, idle, reason in (
        ("--monitor-interval", arguments.monitor_interval != 0.1, "the daemon hears of a failure at once"),
        ("--start-method", arguments.start_method != "spawn", "workers come from perdure's fork server"),
        ("--standby", arguments.standby and cold and arguments.recovery != "in-place", "workers start cold"),
        ("--nnodes", arguments.standalone and arguments.nnodes not in ("1", "1:1"), "--standalone is for one host"),
        ("--rdzv-endpoint", no_rendezvous and arguments.rdzv_endpoint, "the job has one host"),
        ("--rdzv-conf", no_rendezvous and arguments.rdzv_conf, "the job has one host"),
        ("--exclude-after", no_rendezvous and arguments.exclude_after != PATIENCE, "the job has one host"),
        ("--replace-stragglers-after", one_host and arguments.replace_stragglers_after, "the job has one host"),
        *((f"{key} in --rdzv-conf", True, "it is for torch's own rendezvous") for key in rendezvous.idle_keys),
    ):
        if idle:
            yield f"{flag} has no effect, since {reason}"
