"""Everything that a snapshot holds: the objects that the script tracks, and perdure's own records."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
import torch

from perdure.engine.data.feeds import EACH_RANK, Feed, FeedState
from perdure.engine.distributed.group import Group
from perdure.engine.loop.position import Position
from perdure.engine.tracking import adapters, rng
from perdure.engine.tracking.adapters.containers import MEMBER, PerRank, split
from perdure.engine.tracking.changes import StructureChanges
from perdure.engine.tracking.frozen import FrozenWeights
from perdure.engine.tracking.hyperparameters import Hyperparameters
from perdure.engine.tracking.initial_weights import Weights
from perdure.engine.tracking.registry import Lookup, Registry
from perdure.engine.tracking.restorer import Restorer
from perdure.events import Emit, Notice, Resumed, printable
from perdure.state.restore.flat_view import INTERNAL_PREFIX
from perdure.state.restore.saved import SavedState

_log = logging.getLogger(__name__)

__all__ = ["PerRank", "Tracked"]


class Tracked:
    """Collects the state for each snapshot, and decides when each object is restored.

    After a resume an object is restored twice: early, in `job.track`, and in full at the resume point, which is the
    place in the script's loops where the state was captured.
    """

    def __init__(self, group: Group, weights: Weights | None, emit: Emit, exact: bool, apply_settings: bool) -> None:
        self.exact = exact
        self.position = Position()
        self.at_rest = False  # the newest snapshot was taken at the end of a loop
        self.registry = registry = Registry(group)
        self.frozen = FrozenWeights(registry, group)
        self.objects, self.trained = registry.objects, registry.trained
        self.gradients, self.wrappers = registry.gradients, registry.wrappers
        self.saved_feeds: dict[str, FeedState] = {}  # loader positions that no `job.steps` has taken yet
        self.standing_by = False  # this process is a standby, which learns only later which state it resumes from
        self.await_state: Callable[[], None] = lambda: None  # returns once it has
        self.on_arrival: Callable[[], None] = lambda: None  # called at the resume point, after the restore
        self.on_new_settings: Callable[[], None] = lambda: None  # called there if the script's have been applied
        self._group = group
        self._emit = emit
        self._changes = StructureChanges(registry, {}, emit)
        self._hyperparameters = Hyperparameters(emit, apply_settings)
        self._restorer: Restorer | None = None  # until the script has reached the resume point
        self._weights = weights  # what a new run starts from; None once the first loop has begun
        self._unloaded: list[adapters.Stateful] = []  # new objects that wait for `restore_early`
        self._unclaimed: dict[str, Any] = {}  # saved state of objects that the script does not track now
        self._own: dict[str, Callable[[], Any]] = {}
        self._feeds: dict[str, Feed] = {}
        self._rng_marks: dict[str, dict[str, Any]] = {}

    def resume_from(self, saved: SavedState, *, by_choice: bool = False) -> None:
        """Begin to replay towards the point at which `saved` was captured. A process may do so any number of times."""
        self._restorer = restorer = Restorer(saved, self.registry, self._changes, self._group, self.exact)
        self.position.become(msgspec.convert(restorer.record("position", {}), Position))
        self.at_rest, self.standing_by = self.position.loop_ended, False
        self._changes.record = restorer.record("changes", {})
        self._hyperparameters.resume_from(restorer.record("settings", {}), by_choice)
        self.saved_feeds, self._rng_marks = restorer.record("feeds", {}), restorer.record("rng_marks", {})
        self._feeds.clear()
        self._unclaimed.clear()
        self.registry.forget_step()

    @property
    def replaying(self) -> bool:
        """Whether a resumed script is still rerunning code on its way to the resume point."""
        return self._restorer is not None or self.standing_by

    @property
    def version(self) -> int:
        return self.registry.version

    @property
    def per_rank_ids(self) -> set[int]:
        return self.registry.per_rank_ids

    @property
    def script_repeats_changes(self) -> bool:
        """Whether a resumed script must repeat structural changes, which it may do at the start of an epoch."""
        position = self.position
        return bool(self._changes.record and position.loop and position.loops[position.loop].steps)

    def add(self, objects: Mapping[str, Any]) -> None:
        """Track `objects` under their keys, and restore them early if there is a saved state. Collective."""
        self.follow(lambda: objects)

    def follow(self, lookup: Lookup, *, restore: bool = True) -> None:
        """Track whatever `lookup` returns at each boundary. Without `restore`, loading waits for `restore_early`."""
        known = set(self.objects)
        self.registry.add(lookup)
        self._note_new(self.registry.refresh())
        self._changes.accept(only=self.objects.keys() - known)
        if restore:
            self.restore_early()

    def restore_early(self) -> None:
        """Load the saved state or initial weights into newly tracked objects, as far as they fit. Collective."""
        self._note_new(self.registry.refresh())
        if self.standing_by and not all(map(_only_trains, self._unloaded)):
            self.await_state()
        objects, self._unloaded = [each for each in self._unloaded if self.objects.get(each.name) is each], []
        if stages := [stage for stage in self.registry.stages() if stage in objects]:
            self.registry.join_pipeline()
        if self._restorer:
            self._restorer.restage()
        as_built = [adapter for adapter in objects if not self._load(adapter)]
        for module in (adapter for adapter in as_built if isinstance(adapter, adapters.Module)):
            self.registry.check_replicated(module)
        if stages:
            self.registry.check_stages_replicated([stage for stage in stages if stage in as_built])
        # Creating a scheduler sets its optimizer's learning rate. Do not mistake that for the script assigning one.
        scheduled = [adapter.scheduled for adapter in objects]
        self._hyperparameters.remember([*objects, *(o for o in self.trained.optimizers() if o.target in scheduled)])

    def restore_all_early(self) -> None:
        """Do for all objects what `track` would have done, had the saved state been known then."""
        self._unloaded = self.registry.in_order()
        self.restore_early()

    def accept_changes(self) -> None:
        """Do not report the structural changes since the last boundary, because a resumed process will repeat them."""
        self._refresh()
        self._changes.accept()

    def loop_begins(self, name: str) -> None:
        """Call this as an outermost loop with work to do begins. Collective."""
        self.accept_changes()
        self.wrappers.training = True
        self._hyperparameters.before_loop(name, self.objects.values(), to_be_restored=self.replaying)

    def review(self) -> None:
        """Pick up what the script has changed in the tracked objects. Call it at each boundary. Collective."""
        self._refresh()
        self._changes.review(self.position.step)
        if self.position.loop_ended:
            self._hyperparameters.remember(self.objects.values())

    def add_record(self, key: str, state: Callable[[], Any]) -> None:
        """Add the result of `state` to every snapshot, as one of perdure's own records."""
        self._own[key] = state

    def saved_record(self, key: str) -> Any:
        """Return the record that was saved under `key`, or None in a new run and on a rank that a resize has added."""
        restorer = self._restorer
        return restorer.record(key, None) if restorer and not restorer.saved.added else None

    def use_feed(self, key: str, feed: Feed) -> None:
        """Add the position of a loader's feed to every snapshot."""
        self._feeds[key] = feed

    def take_saved_feed(self, key: str) -> FeedState | None:
        state, restorer = self.saved_feeds.pop(key, None), self._restorer
        if state and restorer:
            ranks = restorer.saved.of_each_rank
            return state | {EACH_RANK: lambda: [each.load(INTERNAL_PREFIX + "feeds")[key] for each in ranks()]}
        return state

    def mark_rngs(self, place: str) -> None:
        """Note the RNG states at `place`, or put the noted ones back while replaying.

        The code after `place` runs again after a resume, and must draw the same numbers as it did the first time.
        """
        generators = [adapter for adapter in self.objects.values() if isinstance(adapter, adapters.Generator)]
        if not self.replaying:
            tracked = {generator.name: generator.state() for generator in generators}
            self._rng_marks[place] = {"global": rng.get_state(self._group.device), "tracked": tracked}
        elif mark := self._rng_marks.get(place):
            _log.debug("setting the RNGs back to the mark %r", place)
            rng.set_state(mark["global"], self._group.device)
            for generator in generators:
                if generator.name in mark["tracked"]:
                    generator.restore(mark["tracked"][generator.name])

    def notice_drift(self) -> None:
        """Report modules outside DDP that have come to differ between ranks, and save them per rank. Collective."""
        for name in self.registry.find_drift():
            self._emit(Notice(f"{name} has come to differ between ranks, so each rank saves the whole of its own"))

    def arrive(self) -> None:
        """Restore everything at the resume point, undoing what the script did on its way there. Collective.

        Outside a replay there is nothing to restore, so it is safe to call at every possible resume point.
        """
        if restorer := self._restore():
            self._finish(restorer)

    @contextmanager
    def arriving(self) -> Iterator[None]:
        """Like `arrive`, around the opening of a loader, which sees the restored state but must not change it."""
        restorer = self._restore()
        yield
        if restorer:
            restorer.restore_all_but_weights()
            self._finish(restorer)

    def state(self) -> dict[str, Any]:
        """Return everything that a snapshot holds."""
        ours = {
            "position": msgspec.to_builtins(self.position),
            "rng": rng.get_state(self._group.device),
            "rng_marks": self._rng_marks,
            "feeds": {key: feed.state() for key, feed in self._feeds.items()} | self.saved_feeds,
            "gradients": self.gradients.state(),
            "modes": {module.name: module.changed_modes() for module in self.registry.modules()},
            "layouts": {name: it for name, each in self.objects.items() if (it := each.layout()) is not None},
            "changes": self._changes.state(),
            "ddp": self.wrappers.state(),
            "shape_inference": self.registry.shape_inference.state(),
            "pipeline": self.registry.pipeline.record,
            "per_rank": self.registry.per_rank_modules(),
            "schedulers": self.registry.schedulers(),
            "settings": self._hyperparameters.first,
            **{key: state() for key, state in self._own.items()},
        }
        return self.script_state() | self._unclaimed | {INTERNAL_PREFIX + key: value for key, value in ours.items()}

    def script_state(self) -> dict[str, Any]:
        """Return the state of each tracked object, without perdure's own records."""
        # A tensor that is reachable in two ways is stored under the first key that leads to it.
        states = ((adapter.name, adapter.state()) for adapter in self.registry.in_order())
        return {name: state for name, state in states if state is not MEMBER}

    def target_ids(self) -> set[int]:
        """Return the ids of the tracked objects and their parameters."""
        return {id(adapter.target) for adapter in self.objects.values()} | {id(w.parameter) for w in self.trained}

    def replicated_ids(self) -> set[int]:
        return self.registry.replicated_ids()

    def spare_by_id(self) -> dict[int, bool]:
        """For each tensor that the replicas of this rank's stages all have, whether a lower rank has it too."""
        ids = self.registry.stage_replicated_ids()
        return dict.fromkeys(ids, self._group.rank != min(self.registry.pipeline.replicas.ranks)) if ids else {}

    def optimized_ids(self) -> set[int]:
        """Return the ids of the tensors on this rank's device that only an optimizer's step should change."""
        optimizers = self.trained.optimizers()
        tensors = [parameter for optimizer in optimizers for parameter in optimizer.parameters()]
        tensors += [value for each in optimizers for state in each.live_state.values() for value in state.values()]
        return {id(tensor) for tensor in tensors if torch.is_tensor(tensor) and tensor.device == self._group.device}

    def _note_new(self, new: list[adapters.Stateful]) -> None:
        for adapter in new:
            self._hyperparameters.before_restore(adapter)
        self._unloaded += new

    def _refresh(self) -> None:
        """Pick up objects that have appeared in containers. Not all ranks may have them, so none are compared."""
        for adapter in self.registry.refresh():
            if adapter.name in self._unclaimed:
                self._load(adapter)

    def _load(self, adapter: adapters.Stateful) -> bool:
        """Load one new object. Return False if there is no saved state and no initial weights to load it from."""
        name, restorer = adapter.name, self._restorer
        if name in self._unclaimed:
            _log.debug("%s is tracked again, and gets the state that was kept for it", name)
            adapter.restore(self._unclaimed.pop(name))
        elif restorer and name in restorer.saved:
            error = restorer.restore_early(adapter)
            _log.debug("early restore of %s: %s", name, error or "done")
            self._hyperparameters.after_early_restore(adapter)
            if error and isinstance(adapter, adapters.Module):
                reason = str(error).partition(": ")[2].partition("; ")[0] or str(error)
                self._emit(Notice(printable(f"{name} is restored only when its loop is reached, since {reason}")))
        elif isinstance(adapter, adapters.Value) and split(adapter.target, name)[0]:
            return False  # a container: its members are loaded, or reported, one by one
        elif restorer:
            self._emit(Notice(printable(f"{name} is not in the saved state, and starts as the script made it")))
            return False
        elif self._weights:
            self._weights.load_into(adapter)
        else:
            return False
        return True

    def _restore(self) -> Restorer | None:
        if weights := self._weights:
            self._weights = None
            weights.check_used()
        if restorer := self._restorer:
            restorer.restore()
            self._changes.resumed()
        return restorer

    def _finish(self, restorer: Restorer) -> None:
        """End the replay. Saved state that nothing tracks now is kept, so that later snapshots still hold it."""
        self._restorer, self._unloaded, saved = None, [], restorer.saved
        for name in saved:
            if name not in self.objects and not name.startswith(INTERNAL_PREFIX):
                self._unclaimed[name] = saved.load(name)
                self._emit(Notice(printable(f"{name} was saved but is not tracked now; it is kept until it is")))
        saved.close()
        if self._hyperparameters.apply(self.objects.values(), saved.source.id.step):
            self.on_new_settings()
        _log.debug("restored step %d; waiting for the other ranks", saved.source.id.step)
        self.on_arrival()
        self._group.barrier()
        self._emit(Resumed(saved.source.id.step, saved.source.tier, None))


def _only_trains(adapter: adapters.Stateful) -> bool:
    """Whether a script has no reason to read the object before its loop, as it has for a count or a best score."""
    for_training = isinstance(adapter, adapters.Module | adapters.Optimizer | adapters.Generator)
    return for_training or adapter.scheduled is not None or isinstance(adapter.target, torch.amp.GradScaler)
