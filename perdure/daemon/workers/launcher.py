"""Prepares what torchrun would give each worker: its command, its environment, the TCPStore and log files."""

import logging
import os
import shutil
import socket
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from string import Template

import msgspec
from torch.distributed import TCPStore, is_nccl_available
from torch.distributed.elastic.multiprocessing import LogsDest
from torch.distributed.elastic.utils import macros

from perdure import torch_private
from perdure.daemon.options import Options
from perdure.daemon.peers import addresses
from perdure.daemon.rendezvous.records import Plan
from perdure.daemon.restart_policy import Ending, first_cause
from perdure.daemon.workers.fork_server.messages import Spawn
from perdure.daemon.workers.fork_server.preload import launcher_variables
from perdure.daemon.workers.fork_server.standby import PER_GENERATION
from perdure.daemon.workers.kept_output import KeptOutput
from perdure.daemon.workers.logs import LogFile, LogPipe, Tee, await_log_pipes
from perdure.daemon.workers.spawner import WorkerStart
from perdure.errors import UsageError
from perdure.events import Emit, Notice, printable
from perdure.ipc.messages import Crashed, Role
from perdure.ipc.variables import ADDRESS_VARIABLE, REDIRECTED_VARIABLE, ROLE_VARIABLE
from perdure.monitoring import console
from perdure.run.redaction import Redactor

_log = logging.getLogger(__name__)

_SET_UP_FOLDER = "set-up"  # in the run directory

_FLUSH_TIMEOUT = 0.5  # short, because the last checkpoint is written only after it
_CLOSE_TIMEOUT = 5.0
_MAX_ERROR_FILE = 1 << 20

_TORCHRUN_DEFAULTS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
_NCCL_DEFAULTS = {
    # At an error, end the process without aborting its communicators first. An aborted kernel leaves its output half
    # written and lets the step go on, so a snapshot of that could be stored before the process ends.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
    # The watchdog first sleeps for four times this. The default makes it a minute; 4 s lets the first cause come first.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000",
}


class Launcher:
    """Builds each generation's requests for the `Spawner`. On node rank 0 it also hosts the workers' TCPStore."""

    def __init__(self, options: Options, run_dir: Path, log_dir: Path, redact: Redactor) -> None:
        self.emit: Emit = lambda event: None  # until there is a monitor
        self._redact = redact
        self._options = options
        self._config = options.elastic
        self._run_dir = run_dir
        try:
            self._logs_specs = options.logs_specs(log_dir)
        except OSError as error:
            raise UsageError(f"cannot use --log-dir: {error}") from None
        numa = self._config.numa_options
        self._cpus = [torch_private.numa_cpus(rank, numa) if numa else None for rank in range(options.ranks)]
        self._store: TCPStore | None = None
        self._reserved: socket.socket | None = None
        self._attempts = 0
        self._kept_output = KeptOutput(run_dir / "logs")
        self._prints_tracebacks: set[int] = set()  # the ranks whose stderr is redirected
        self._logs = LogsDest()

    def reserve_port(self, address: str) -> int:
        """Bind a port for the next generation's TCPStore ahead of time, so that the plan can give it to all hosts."""
        if self._options.master_port:
            self._store = None  # it holds the fixed port
        if not self._reserved:
            alone = self._options.alone
            self._reserved = listen_for_workers(self._options) if alone else addresses.listen_for_peers(address, 0)
        return int(self._reserved.getsockname()[1])

    def take_node_rank(self, plan: Plan, node_rank: int) -> None:
        """Close the last TCPStore, which holds dead workers' addresses, and on node rank 0 start a new one."""
        self._store = None
        if node_rank == 0 and (listener := self._reserved):
            _log.debug("serving the workers' TCPStore at %s:%d", plan.nodes[0].address, plan.store_port)
            self._reserved = None
            self._store = TCPStore(
                plan.nodes[0].address, plan.store_port, is_master=True, master_listen_fd=listener.detach()
            )

    def prepare(
        self, plan: Plan, node_rank: int, sockets: Mapping[int, str], warm: bool, *, standby: bool = False
    ) -> list[WorkerStart]:
        """Open log files and return a request for each local rank in `sockets`, which has its daemon's address."""
        variables = {rank: self._variables(plan, node_rank, rank) for rank in range(self._options.ranks)}
        if not standby:
            self._open_logs(variables)
        ranks = plan.ranks_at(node_rank)
        stdouts, stderrs = (self._open_pipes(stream, ranks, sockets) for stream in (1, 2))
        self._prints_tracebacks = (self._prints_tracebacks - {ranks[n] for n in sockets}) | {ranks[n] for n in stderrs}
        starts = []
        for rank, address in sockets.items():
            ours = {ADDRESS_VARIABLE: address} | ({REDIRECTED_VARIABLE: "1"} if rank in stderrs else {})
            if self._options.policy.in_place:
                record = os.fsencode(self._run_dir / _SET_UP_FOLDER / f"rank-{ranks[rank]}")
                role = Role(ranks[rank], plan.world_size, plan.cohort, record, standby or plan.in_place, standby)
                ours[ROLE_VARIABLE] = msgspec.json.encode(role).decode()
            pipes = {stream: ends[rank] for stream, ends in ((1, stdouts), (2, stderrs)) if rank in ends}
            pipes |= console.open_for_a_worker({1, 2} - pipes.keys(), partial(self._kept_output.add, ranks[rank]))
            starts.append(WorkerStart(self._request(rank, variables[rank] | ours, warm), pipes))
        return starts

    def guesses(self, plan: Plan, node_rank: int) -> list[Spawn]:
        """The requests for standbys, under `--standby`: this generation's, less the variables that always change."""
        ranks = range(self._options.ranks if self._options.standby else 0)
        return [self._request(rank, self._variables(plan, node_rank, rank), True, PER_GENERATION) for rank in ranks]

    def recorded_crash(self, local_rank: int) -> Crashed | None:
        """What torchelastic's `@record` wrote, for a worker that could not tell the daemon itself."""
        try:
            with open(self._logs.error_files[local_rank], "rb") as file:
                message = msgspec.json.decode(file.read(_MAX_ERROR_FILE))["message"]
            return Crashed("exception", message["message"].partition("\n")[0], "")  # it has printed its traceback
        except (OSError, LookupError, TypeError, AttributeError, RecursionError, msgspec.DecodeError) as error:
            _log.debug("local rank %d left no usable error file: %r", local_rank, error)
            return None

    def remove_set_up_records(self) -> None:
        """Call it once the job has ended on all hosts. The records may hold a copy of the weights."""
        if self._options.policy.in_place:
            shutil.rmtree(self._run_dir / _SET_UP_FOLDER, ignore_errors=True)

    def keep_output_as(self, generation: int) -> None:
        console.catch_up()
        self._kept_output.generation = generation

    def keep_endings(self, endings: Sequence[Ending]) -> None:
        """Add to the failed ranks' kept output how they ended, which they tell the daemon and do not print."""
        console.catch_up()
        for ending in (ending for ending in endings if ending.crash or ending.exit_code):
            failure = first_cause([ending])
            traceback = "" if ending.rank in self._prints_tracebacks else failure.traceback
            summary = failure.summary(socket.gethostname(), None)
            self._kept_output.add(ending.rank, printable(self._redact(f"{traceback}perdure: {summary}\n")).encode())

    def close(self) -> None:
        """Wait until all that the workers wrote has been passed on and kept."""
        await_log_pipes(_CLOSE_TIMEOUT)
        console.catch_up()
        self._kept_output.flush(_CLOSE_TIMEOUT)

    def flush_logs(self) -> None:
        """Wait briefly for the dead workers' last output, so that it comes before the daemon's next line."""
        await_log_pipes(_FLUSH_TIMEOUT)

    def _request(self, rank: int, variables: dict[str, str], warm: bool, without: Collection[str] = ()) -> Spawn:
        environment = os.environ | variables | {"PERDURE_RUN_DIR": str(self._run_dir)}
        return Spawn(
            local_rank=rank,
            command=[os.fsencode(word) for word in macros.substitute(self._options.command, str(rank))],
            environment={
                os.fsencode(key): os.fsencode(text) for key, text in environment.items() if key not in without
            },
            warm=warm,
            cpus=self._cpus[rank],
        )

    def _open_logs(self, variables: dict[int, dict[str, str]]) -> None:
        """Create this generation's log folder.

        torch names the folder by the restart count and empties it. A host that joins or leaves does not raise that
        count, so torch is given a count of generations instead.
        """
        count = "TORCHELASTIC_RESTART_COUNT"
        restarts = variables[0][count]
        variables[0][count], self._attempts = str(self._attempts), self._attempts + 1
        try:
            self._logs = self._logs_specs.reify(variables)
        except OSError as error:  # the last generation's log files will do, but its error files would mislead
            self._logs.error_files = {}
            folder = self._logs_specs.root_log_dir
            self.emit(Notice(printable(f"cannot make new log files in {folder}: {error.strerror}")))
        variables[0][count] = restarts

    def _variables(self, plan: Plan, node_rank: int, rank: int) -> dict[str, str]:
        """torchrun's environment variables for the worker whose local rank is `rank`."""
        options, max_restarts = self._options, self._options.policy.max_restarts
        variables = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), plan.ranks_at(node_rank).start + rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), plan.world_size),
            "LOCAL_RANK": rank,
            "LOCAL_WORLD_SIZE": options.ranks,
            "GROUP_RANK": node_rank,
            "GROUP_WORLD_SIZE": len(plan.nodes),
            "ROLE_NAME": self._config.role,
            "MASTER_ADDR": plan.nodes[0].address,
            "MASTER_PORT": plan.store_port,
            "TORCHELASTIC_RESTART_COUNT": plan.history.restarts,
            "TORCHELASTIC_MAX_RESTARTS": 2**31 - 1 if max_restarts is None else max_restarts,
            "TORCHELASTIC_RUN_ID": options.rendezvous.id or plan.run_id,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": self._config.signals_to_handle,
            **nccl_variables(),
            **launcher_variables(options.ranks > 1),
        }
        # By default gloo uses the address of the machine's host name, which other hosts may not be able to reach.
        if not options.alone and (interface := addresses.interface_with(plan.nodes[node_rank].address)):
            variables["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", interface)
        if self._config.virtual_local_rank:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            variables["LOCAL_RANK"] = 0
            variables["CUDA_VISIBLE_DEVICES"] = rank if visible is None else visible.split(",")[rank].strip()
        return {name: str(value) for name, value in variables.items()}

    def _open_pipes(self, stream: int, ranks: range, local_ranks: Collection[int]) -> dict[int, int]:
        """For each of `local_ranks` whose stdout (1) or stderr (2) is redirected, the descriptor that it writes to."""
        config, logs = self._config, self._logs
        paths, teed, filters, copy = {
            1: (logs.stdouts, logs.tee_stdouts, config.duplicate_stdout_filters, logs.filtered_stdout),
            2: (logs.stderrs, logs.tee_stderrs, config.duplicate_stderr_filters, logs.filtered_stderr),
        }[stream]
        filtered, ends = LogFile(copy, self.emit) if filters else None, {}
        template = Template(config.log_line_prefix_template or "[${role_name}${local_rank}]:")
        for rank in local_ranks:
            if path := paths.get(rank):
                macros = {"role_name": config.role, "rank": ranks[rank], "local_rank": rank}
                prefix = template.safe_substitute(macros, hostname=socket.gethostname())
                shown = rank in teed and path != os.devnull
                tee = Tee(prefix, console.writers[stream].write, filters or (), filtered) if shown else None
                keep = partial(self._kept_output.add, ranks[rank])
                ends[rank] = LogPipe(LogFile(path, self.emit), tee, keep).write_end
        return ends


def nccl_variables() -> dict[str, str]:
    """The settings of torch's NCCL watchdog for workers. The daemon's own environment overrides them."""
    defaults = _NCCL_DEFAULTS if is_nccl_available() else _TORCHRUN_DEFAULTS
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def listen_for_workers(options: Options) -> socket.socket:
    """Bind the TCPStore's socket on `--master-addr` only, and not on all interfaces: the store has no password."""
    address = options.master_addr, options.master_port
    try:
        return addresses.listen(*address)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot listen on --master-addr {address[0]} --master-port {address[1]}: {error}") from None
