"""A run's ownership of its checkpoint folder: keeps other jobs out, and tells its own checkpoints from theirs."""

import logging
import os
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from functools import cache
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from perdure.errors import UsageError, ignoring
from perdure.events import Emit, Notice, printable
from perdure.run.directory import RunDir
from perdure.run.lock import JobLock, how_to_fork
from perdure.state.cadence import Retention
from perdure.state.checkpoints import locations
from perdure.state.checkpoints.claims import Claim, Claims
from perdure.state.checkpoints.directory import Checkpoints
from perdure.state.checkpoints.folders import Folder, is_retryable, open_folder
from perdure.state.checkpoints.lineage import Owner, Owners
from perdure.state.checkpoints.retention import first_of_each_period, worth_keeping
from perdure.state.format.manifest import Checkpoint
from perdure.state.settings import StateSettings
from perdure.state.snapshots.records import SnapshotId, Start

_log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

_RETRY_PAUSES = 0.5, 1.0, 2.0, 4.0  # seconds between retries when the storage does not answer at launch
_RECONNECT_TIME = 3.0  # seconds that a surviving host of this job needs to find a restarted rendezvous


class Beginning(NamedTuple):
    """A launch's first generation number, the state that it starts from, and the steps whose batches it skips."""

    generation: int
    past: Checkpoint | Start | None
    skipped: list[tuple[int, int]]


class Ownership:
    """Claims the checkpoint folder for this run, records the run as its owner, and finds the state to resume from."""

    def __init__(
        self, run_dir: RunDir, settings: StateSettings, rdzv_id: str | None, emit: Emit, host: str | None = None
    ) -> None:
        """Runs with the same `rdzv_id` count as one job. `host` is this daemon's id at the rendezvous."""
        self.checkpoints = Checkpoints(open_folder(run_dir.checkpoints), self._record_owner)
        self._run_dir = run_dir
        self._settings = settings
        self._rdzv_id = None if rdzv_id == "none" else rdzv_id  # torchrun's default
        self._emit = emit
        self._notify_once = cache(lambda text: emit(Notice(printable(text))))
        self._recorded: Owner | None = None
        # A multi-host job claims the run directory too. Its lock admits every host with the same rendezvous flags,
        # and two jobs may have the same.
        folders = [open_folder(run_dir.path)] * bool(run_dir.lock.job) + [self.checkpoints.root]
        self._claims = [Claims(folder, run_dir.lock, host) for folder in folders]

    def begin_single_host(self, *, thorough: bool) -> Beginning:
        """For a single-host job: claim the folder, and find the state to resume from."""

        def begin() -> Beginning:
            self.acquire()
            generation, past = self.next_generation(), self.find_resume_state(thorough=thorough)
            return Beginning(generation, past, self.checkpoints.lineage.skipped_steps())

        for text in self._settings.notices:
            self._notify_once(text)
        return _with_retries(begin, self.checkpoints.root)

    def acquire(self, group: str = "", hosts: Collection[str] = ()) -> None:
        """Claim the folders, or raise UsageError if a live job has one. Claims of `group` or `hosts` are our own."""

        def is_ours(claim: Claim) -> bool:
            return claim.holder in hosts or claim.group == group != ""

        for claims in self._claims:
            claims.acquire(group, is_ours, _RECONNECT_TIME if self._run_dir.lock.job else 1)

    def refuse_if_held(self) -> None:
        """Before the rendezvous, raise UsageError if the holder has other rendezvous flags, and so is another job."""
        if rival := self._claims[-1].rival(lambda claim: claim.job == self._run_dir.lock.job):
            raise rival.refusal(self.checkpoints.root)

    def hold(self, group: str) -> None:
        for claims in self._claims:
            claims.hold(group)

    def release(self) -> None:
        for claims in self._claims:
            claims.release()

    def close(self) -> None:
        self.release()
        for claims in self._claims:
            claims.close()

    def next_generation(self) -> int:
        locations.check_checkpoint_dir(self._run_dir, self.checkpoints)
        return self.checkpoints.next_generation()

    def find_resume_state(self, *, thorough: bool) -> Checkpoint | Start | None:
        """The newest good checkpoint, or else what `--resume-from` names, or else None."""
        owners = self.checkpoints.lineage.owners()
        self._refuse_if_continued(owners)
        self._report_remembered_retention(owners)
        if not (checkpoint := self.checkpoints.newest_good(self._emit, thorough=thorough)):
            _log.debug(
                "the run has no checkpoint, and starts from %s", "--resume-from" if self._settings.start else "scratch"
            )
            return self._settings.start and self._resolve(self._settings.start)
        id = checkpoint.manifest.id
        _log.debug("resuming from %s, whose owner is %s", id.name, owners.at(id.generation))
        if not self._is_own(id, owners):
            self._notify_once(
                f"the checkpoint of step {id.step:,} in {self.checkpoints.root} is from "
                f"{self._describe(owners.at(id.generation))}; this run goes on from it, and deletes nothing that "
                "it inherited (--fresh starts over)"
            )
        self.report_resume_from_ignored(id.step)
        return checkpoint

    def report_resume_from_ignored(self, step: int) -> None:
        if start := self._settings.start:
            self._notify_once(
                f"--resume-from has no effect this time, since the run has step {step:,} to go on from; "
                + how_to_fork(os.fsdecode(start.location))
            )

    @property
    def _owner(self) -> Owner:
        return Owner.of(self._run_dir.run_id, self._rdzv_id)

    def _resolve(self, start: Start) -> Start:
        locations.pin(start := locations.resolve(start, self._emit))
        if start.source and start.allow_pickle:
            self._notify_once("--allow-pickle has no effect, since a checkpoint of perdure's has nothing to unpickle")
        return start

    def _is_own(self, id: SnapshotId, owners: Owners) -> bool:
        owner = owners.at(id.generation)
        return self._owner.is_same_job(owner) if owner else self._run_dir.predates_owners

    def _refuse_if_continued(self, owners: Owners) -> None:
        """Raise UsageError if another run has written to the folder since this run last did."""
        me, root = self._owner, self.checkpoints.root
        mine, history = owners.newest_of(me), self.checkpoints.history()
        if not mine and not self._run_dir.had_started:
            return
        other = owners.at(history[0].generation) if history else None if mine else owners.newest
        if not other or me.is_same_job(other) or (mine and mine.since > other.since):
            return
        own = next((id for id in history if self._is_own(id, owners)), None)
        source = root / own.name if own else "one of this run's checkpoints (another's --fresh moves them to replaced/)"
        problem = f"{root} has since been continued by {self._describe(other)}, whose weights are not this run's"
        raise UsageError(printable(f"{problem}; {how_to_fork(source)}"))

    def _report_remembered_retention(self, owners: Owners) -> None:
        given, mine = self._settings.retention, owners.newest_of(self._owner)
        stored = mine.retention if mine else Retention()
        flags = [f"--keep-last={stored.last}"] * bool(stored.last and not given.last)
        flags += [f"--keep-every={stored.every}"] * bool(stored.period and not given.every)
        if flags:
            self._notify_once(f"the run remembers {' and '.join(flags)} from an earlier launch")

    def _record_owner(self, generation: int) -> None:
        """Record this run as the owner, before `generation` writes anything. Raises UsageError if another took over."""
        me, lineage = self._owner, self.checkpoints.lineage
        owners = lineage.owners()
        newest, mine, recorded = owners.newest, owners.newest_of(me), self._recorded == me
        if newest and not me.is_same_job(newest) and (recorded or newest.since >= generation):
            raise UsageError(f"{self.checkpoints.root} has been taken over by {self._describe(newest)}")
        if recorded:
            return
        for id in self._named_by_flags():
            _log.debug("pinning %s: --resume-from or an argument of the script names it", id.name)
            lineage.mark("pinned", id)
        me = replace(me, since=generation, retention=self._settings.retention.over(mine.retention if mine else None))
        if not newest and self._run_dir.predates_owners:
            self._pin_unless_explained(me.retention)
            me = replace(me, since=0)
        if mine and mine.retention.every != me.retention.every:  # the last launch may have died before it marked all
            manifests = [each for each in self.checkpoints.manifests() if self._is_own(each.id, owners)]
            for id in first_of_each_period(manifests, mine.retention):
                lineage.mark("kept", id)
        if not newest or (replace(newest, since=me.since) != me and newest.since <= me.since):
            lineage.record_owner(me, printable(str(self._run_dir.path)))
        self._recorded = self._owner
        with ignoring(OSError):
            self._run_dir.remember_start()

    def _pin_unless_explained(self, rule: Retention) -> None:
        """Pin the checkpoints that predate owner records, if there are more of them than `rule` would have left.

        Their retention settings were not stored, and the surplus shows that some were meant to stay.
        """
        manifests = self.checkpoints.manifests()
        lenient = replace(rule, last=max(rule.count, Retention().count))
        if len({id.step for id in worth_keeping(manifests, lenient)}) < len({each.id.step for each in manifests}):
            for manifest in manifests:
                self.checkpoints.lineage.mark("pinned", manifest.id)
            self._notify_once(
                f"the {len(manifests)} checkpoints so far were kept by settings that are not known, so all stay"
            )

    def _named_by_flags(self) -> set[SnapshotId]:
        """The checkpoints in this folder that --resume-from or the script's arguments name, or name a file in."""
        words = [*self._run_dir.launch.arguments]
        if start := self._settings.start:
            with ignoring(UsageError):  # a URL that cannot be used names nothing here
                words.append(locations.name_inside(os.fsdecode(start.location), self.checkpoints))
        named = {SnapshotId.parse(part) for word in words for part in re.split(r"[/=,:]", word)}
        return {id for id in named if id and self.checkpoints.is_committed(id)}

    def _describe(self, owner: Owner | None) -> str:
        if not owner:
            return "an earlier run"
        run_dir = self.checkpoints.lineage.run_dir_of(owner)
        return f"the run {owner.run_id}" + (f" in {run_dir}" if run_dir else "")


@contextmanager
def exclusive_use(location: str, lock: JobLock) -> Iterator[bool]:
    """For `--fresh`: keep all other processes out of a checkpoint folder.

    Yields False if this host's own job is running there, and raises UsageError if another job is.
    """
    folder = open_folder(location)
    claims = Claims(folder, lock, clearing=True)

    def take() -> bool:
        # Hosts that start together take turns, and all but the first find nothing left to move.
        while rival := claims.try_acquire() if locations.holds_a_run(folder) else claims.rival():
            if not rival.clearing and lock.job and rival.job == lock.job:
                _log.debug("--fresh moves nothing: host %s of this job is running", rival.holder)
                return False
            if not rival.clearing:
                claims.acquire()
                break
            _log.debug("--fresh waits for %s, which is moving the old checkpoints aside", rival.holder)
            time.sleep(_RETRY_PAUSES[0])
        return True

    with closing(claims):
        yield _with_retries(take, folder)


def explain(error: OSError, folder: Folder) -> str:
    return printable(f"cannot use the checkpoints in {folder}: {error}")


def _with_retries(ask: Callable[[], Answer], folder: Folder) -> Answer:
    """Call `ask`, retry storage errors, then raise UsageError. An outage must never look like an empty folder."""
    pauses = iter(_RETRY_PAUSES)
    while True:
        try:
            return ask()
        except OSError as error:
            if not is_retryable(error) or not (pause := next(pauses, 0)):
                raise UsageError(explain(error, folder)) from None
            _log.debug("retrying %s in %g s: %s", folder, pause, error)
            time.sleep(pause)
