"""`perdure run`: check the flags, open the run directory, and run the daemon until the job ends."""

import asyncio
import json
import logging
import os
import signal
import socket
import tempfile
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from perdure import events
from perdure.cli import flags
from perdure.cli.default_run_dir import default_run_dir
from perdure.daemon.command_server import CommandServer
from perdure.daemon.options import Options
from perdure.daemon.rendezvous.run_storage import RunStorage
from perdure.daemon.supervisor import Supervisor
from perdure.daemon.workers import processes
from perdure.daemon.workers.fork_server.client import ForkServer
from perdure.daemon.workers.fork_server.preload import forecast
from perdure.daemon.workers.launcher import Launcher, listen_for_workers
from perdure.daemon.workers.spawner import cold_start_notice
from perdure.errors import UsageError, ignoring
from perdure.ipc.variables import LOG_LEVEL_VARIABLE
from perdure.monitoring import console, debug_log, http
from perdure.monitoring.monitor import Monitor
from perdure.monitoring.notify import Notifier
from perdure.run.commands import Daemon, excluded_hosts
from perdure.run.directory import RunDir, read_record
from perdure.run.redaction import Redactor
from perdure.state.checkpoints import locations
from perdure.state.checkpoints.folders import open_folder
from perdure.state.checkpoints.ownership import exclusive_use
from perdure.state.snapshots.records import step_of

_log = logging.getLogger(__name__)

_EXIT_CODES = {"finished": 0, "gave up": 1, "refused": 2}
_STOPPED_FOR_GOOD = 3  # neither finished, nor to be started again by a scheduler
_UNFIT = 4  # this host has failed a health check, which must not make a scheduler fail the job


def run(words: Sequence[str], server: ForkServer) -> int:
    """Returns the exit code. `server` was started before the flags were parsed, and is replaced if it does not fit."""
    arguments, redact = flags.parse(words), Redactor(words)
    if level_changed := arguments.log_level not in (None, os.environ.get(LOG_LEVEL_VARIABLE)):
        os.environ[LOG_LEVEL_VARIABLE] = arguments.log_level  # the fork server and the workers inherit it
    debug_log.configure("daemon", redact)
    options = Options(arguments)
    redact.add([options.rendezvous.password, *(receiver.url for receiver in options.notify)])
    listener = http.listen(options.http_host, options.http_port)
    if options.alone:
        listen_for_workers(options).close()  # fail now if the port is taken
    preload = {} if options.why_cold else forecast(options.script_file, options.ranks > 1)
    if preload != server.preload or level_changed:
        _log.debug("replacing the fork server, which was started before the flags were parsed")
        server.kill()
        server = ForkServer(preload, words)

    path, advice = (options.run_dir, None) if options.run_dir else default_run_dir(options.launch)
    run_dir = _open_run_dir(path, options)
    _log.debug("run %s in %s; host %s with %d ranks", run_dir.run_id, run_dir.path, options.host_id, options.ranks)
    me = Daemon(options.host_id, events.printable(socket.gethostname()), os.getpid(), http.url_of(listener))
    if (excluded := any(map(me.is_named, excluded_hosts(run_dir.path)))) and options.alone:
        raise UsageError(f"this host is excluded from the run; see perdure exclude {run_dir.path} {me.host} --undo")
    texts = advice, *run_dir.notices, *options.notices
    notices: list[events.Event] = [events.Notice(events.printable(text)) for text in texts if text]
    storage = RunStorage(run_dir, options.state, options.rdzv_id, options.host_id, notices.append)
    if options.why_cold:
        notices.append(cold_start_notice(options.why_cold))
    notices.append(events.Notice(f"progress and metrics are at {me.url}"))

    async def supervise(launcher: Launcher) -> int:
        monitor = Monitor(run_dir, options.host_id, options.alone, redact)
        monitor.listeners.append(notifier := Notifier(options.notify, monitor.progress, run_dir.path, monitor.emit))
        with closing(monitor), closing(http.Server(listener, monitor)) as routes:
            emit = storage.emit = launcher.emit = monitor.emit
            supervisor = Supervisor(options, run_dir, storage, launcher, server, monitor)
            supervisor.set_excluded(excluded)
            commands = CommandServer(run_dir.path, me, supervisor.commands.carry_out, supervisor.set_excluded)
            for number in options.stop_signals:
                asyncio.get_running_loop().add_signal_handler(number, supervisor.on_signal, number)
            if options.alone:
                supervisor.plan_events.run_started(run_dir.run_id, options.ranks, step)
            for notice in notices:
                emit(notice)
            emit(ended := await supervisor.run())
            _log.debug("the run has ended on this host: %s", ended.outcome)
            await asyncio.gather(routes.tell_the_end(), notifier.close())
            await commands.close()
        for number in options.stop_signals:  # a repeated signal must not change the exit code
            asyncio.get_running_loop().remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)
        if ended.outcome == "gave up" and supervisor.plan_events.last_failure:
            _write_error_file(supervisor.plan_events.last_failure, redact)
        if supervisor.unfit and ended.outcome == "gave up":
            return _UNFIT
        return _EXIT_CODES.get(
            ended.outcome, _STOPPED_FOR_GOOD if supervisor.stop.by_command else 128 + supervisor.stop.signal
        )

    processes.adopt_orphans()
    with closing(storage), tempfile.TemporaryDirectory(prefix="perdure-", ignore_cleanup_errors=True) as scratch:
        step = step_of(storage.look_ahead()) if options.alone else None
        if not options.alone:
            storage.arrive()
        if storage.checkpoints.root.is_local:
            console.disk_reserve.keep_for(run_dir.checkpoints)
        launcher = Launcher(options, run_dir.path, run_dir.logs if options.keeps_logs else Path(scratch), redact)
        # Not asyncio.run, which would wait for a thread that is stuck on a dead disk or a name lookup.
        with closing(launcher):
            return asyncio.new_event_loop().run_until_complete(supervise(launcher))


def _open_run_dir(path: Path, options: Options) -> RunDir:
    elsewhere, start = options.state.checkpoint_dir, options.state.start
    if options.fresh and not elsewhere:
        with ignoring(UsageError):  # a damaged record is one reason to start over
            elsewhere = record.checkpoint_dir if (record := read_record(path)) else None
    if options.fresh and start:
        source = str(open_folder(os.fsdecode(start.location)))
        if locations.goes_with_the_run(source, str(path.absolute()), elsewhere):
            raise UsageError(
                f"--fresh would move {source} aside; to start from it, give the new run a place of its own"
            )

    def start_over(label: str) -> None:
        if elsewhere:
            locations.move_aside(elsewhere, label)

    fresh = start_over if options.fresh else None
    guard = partial(exclusive_use, elsewhere or str(path / "checkpoints"))
    return RunDir(path, options.launch, checkpoint_dir=elsewhere, start_over=fresh, guard=guard, job=options.lock_name)


def _write_error_file(failure: events.WorkerFailed, redact: Redactor) -> None:
    """Write the failure to TORCHELASTIC_ERROR_FILE in torchrun's format, for a scheduler to read."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": redact(failure.traceback), "timestamp": str(int(failure.time))}
        with ignoring(OSError):
            Path(path).write_text(json.dumps({"message": {"message": redact(failure.summary), "extraInfo": details}}))
