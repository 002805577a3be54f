"""Everything that a snapshot holds: the objects that the script tracks, and perdure's own records."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from perdure import faults
from perdure.engine import adapters, rng
from perdure.engine.feeds import Feed, FeedState
from perdure.engine.gradients import Gradients
from perdure.engine.group import Group
from perdure.engine.learned import Learned
from perdure.engine.position import Position
from perdure.engine.replicas import Wrappers, check_replicated, drifted
from perdure.engine.weights import Weights
from perdure.errors import UsageError
from perdure.events import Emit, Notice, Resumed, printable
from perdure.state.outlines import OURS
from perdure.state.saved import SavedState
from perdure.state.shards import is_dtensor


@dataclass(frozen=True)
class PerRank:
    """Tells `job.track` that a module's parameters differ from rank to rank on purpose."""

    target: Any


class Tracked:
    def __init__(
        self, group: Group, saved: SavedState | None, weights: Weights | None, emit: Emit, exact: bool
    ) -> None:
        self.exact = exact
        self.position = msgspec.convert(saved.load(OURS + "position"), Position) if saved else Position()
        self.at_rest = self.position.loop_ended  # the newest snapshot is of a loop's end
        self.gradients = Gradients()
        self.wrappers = Wrappers()
        self._group = group
        self._emit = emit
        self._saved = saved  # until the script is back where that was captured
        self._weights = weights  # until the first loop
        self.objects: dict[str, adapters.Stateful] = {}
        self.learned = Learned(self.objects)
        self.per_rank_ids: set[int] = set()  # of the tensors that differ between ranks on purpose
        self._unclaimed: dict[str, Any] = {}
        self._own: dict[str, Callable[[], Any]] = {}
        self._replicated: dict[int, torch.Tensor] = {}
        self._models = adapters.Models()
        self._feeds: dict[str, Feed] = {}
        self._saved_feeds: dict[str, FeedState] = saved.load(OURS + "feeds") if saved else {}
        self._settings: dict[str, dict[str, str]] = saved.load(OURS + "settings") if saved else {}
        self._rng_marks: dict[str, dict[str, Any]] = saved.load(OURS + "rng_marks") if saved else {}

    @property
    def replaying(self) -> bool:
        """Whether a resumed script is still passing code that ran before."""
        return self._saved is not None

    def add(self, objects: Mapping[str, Any]) -> None:
        added = []
        for name, target in objects.items():
            per_rank = isinstance(target, PerRank)
            for adapter in adapters.adapt(name, target.target if per_rank else target, self._models):
                if self._is_new(adapter):
                    added.append((adapter, per_rank))
        added.sort(key=lambda entry: not isinstance(entry[0], adapters.Module))  # their misfits say the most
        for adapter, per_rank in added:
            self.objects[adapter.name] = adapter
            if isinstance(adapter, adapters.Module):
                self._add_module(adapter, per_rank)
            elif isinstance(adapter, adapters.Optimizer):
                self.gradients.watch(adapter)
            elif per_rank:
                self.per_rank_ids.add(id(adapter.target))
        self.wrappers.settle()
        for adapter, _ in added:
            self._compare_settings(adapter)
            if adapter.name in self._unclaimed:
                adapter.restore(self._unclaimed.pop(adapter.name))
            elif self._saved and adapter.name in self._saved:
                adapter.restore_early(adapter.read(self._saved))
            elif self._saved:
                self._emit(Notice(f"{adapter.name} is not in the saved state, and starts as the script made it"))
            elif self._weights:
                self._weights.load_into(adapter)

    def keep_own(self, key: str, state: Callable[[], Any]) -> Any:
        """Save what `state` gives, as a record of perdure's. Returns the saved one, which an added rank lacks."""
        self._own[key], saved = state, self._saved
        had_one = saved and OURS + key in saved and self._group.rank < saved.source.world_size
        return saved.load(OURS + key) if saved and had_one else None

    def use_feed(self, key: str, feed: Feed) -> None:
        self._feeds[key] = feed

    def take_saved_feed(self, key: str) -> FeedState | None:
        return self._saved_feeds.pop(key, None)

    def mark_rngs(self, place: str) -> None:
        """The code after `place` runs again after a resume, and must draw the numbers that it drew before."""
        generators = [adapter for adapter in self.objects.values() if isinstance(adapter, adapters.Generator)]
        if not self.replaying:
            tracked = {generator.name: generator.state() for generator in generators}
            self._rng_marks[place] = {"global": rng.get_state(self._group.device), "tracked": tracked}
        elif mark := self._rng_marks.get(place):
            rng.set_state(mark["global"], self._group.device)
            for generator in generators:
                if generator.name in mark["tracked"]:
                    generator.restore(mark["tracked"][generator.name])

    def notice_drift(self) -> None:
        """Keep per rank from now on any module that DDP does not hold together and that has come apart. Collective."""
        if self._group.size == 1:
            return
        synchronised = self.wrappers.synchronised_ids()
        loose = {
            module.name: parameters
            for module in self._modules()
            if (
                parameters := [
                    p
                    for _, p in module.parameters
                    if id(p) in self._replicated and id(p) not in synchronised and not is_dtensor(p)
                ]
            )
        }
        for name, apart in zip(loose, drifted(self._group, list(loose.values())) if loose else (), strict=True):
            if apart:
                self._emit(Notice(f"{name} has come to differ between ranks, so each rank saves the whole of its own"))
                for parameter in loose[name]:
                    self._replicated.pop(id(parameter), None)

    def arrive(self) -> None:
        """The script is at the point of capture. Undo whatever it did on the way here."""
        if weights := self._weights:
            self._weights = None
            weights.check_used()
        saved, self._saved = self._saved, None
        if saved is None:
            return
        modes = saved.load(OURS + "modes")
        for name in saved:
            if adapter := self.objects.get(name):
                adapter.restore(adapter.read(saved))
                if isinstance(adapter, adapters.Module):
                    adapter.restore_modes(modes.get(name, {}))
            elif not name.startswith(OURS):
                self._unclaimed[name] = saved.load(name)
                self._emit(Notice(f"{name} was saved but is not tracked now; it is kept until it is"))
        faults.point("mid restore", self.position.step)
        self.gradients.restore(self._saved_gradients(saved))
        self.wrappers.restore(saved.load(OURS + "ddp"))
        source, device = saved.source, self._group.device
        if self._group.rank < source.world_size or self.exact:
            rng.set_state(saved.load(OURS + "rng"), device)
        else:  # an added rank must not repeat rank 0's numbers
            rng.set_state(saved.load(OURS + "rng"), rng.CPU)
            rng.seed_all(rng.derive(int(torch.randint(1 << 62, (), device="cpu")), self._group.rank), device)
        self._group.barrier()
        self._emit(Resumed(source.id.step, source.tier, None))

    def state(self) -> dict[str, Any]:
        ours = {
            "position": msgspec.to_builtins(self.position),
            "rng": rng.get_state(self._group.device),
            "rng_marks": self._rng_marks,
            "feeds": {key: feed.state() for key, feed in self._feeds.items()} | self._saved_feeds,
            "gradients": self.gradients.state(),
            "modes": {module.name: module.changed_modes() for module in self._modules()},
            "ddp": self.wrappers.state(),
            "settings": self._settings,
            **{key: state() for key, state in self._own.items()},
        }
        return self.scripts_state() | self._unclaimed | {OURS + key: value for key, value in ours.items()}

    def scripts_state(self) -> dict[str, Any]:
        # Modules first: a tensor that is reachable in two ways is stored under the first key that leads to it.
        objects = sorted(self.objects.values(), key=lambda adapter: not isinstance(adapter, adapters.Module))
        return {adapter.name: adapter.state() for adapter in objects}

    def target_ids(self) -> set[int]:
        """Of the tracked objects and their parameters."""
        return {id(adapter.target) for adapter in self.objects.values()} | {id(w.parameter) for w in self.learned}

    def replicated_ids(self) -> set[int]:
        """The tensors that all ranks have in common: the modules' parameters, and optimizers' state for them."""
        ids = set(self._replicated)
        for adapter in self.objects.values():
            if isinstance(adapter, adapters.Optimizer):
                for parameter, state in adapter.target.state.items():
                    if id(parameter) in self._replicated:
                        ids.update(map(id, state.values()))
        return ids

    def optimized_ids(self) -> set[int]:
        """The accelerator's tensors that nothing but an optimizer's step should change."""
        optimizers = self.learned.optimizers()
        tensors = [parameter for optimizer in optimizers for parameter in optimizer.parameters()]
        tensors += [
            value for optimizer in optimizers for state in optimizer.live_state.values() for value in state.values()
        ]
        return {id(tensor) for tensor in tensors if torch.is_tensor(tensor) and tensor.device == self._group.device}

    def _saved_gradients(self, saved: SavedState) -> dict[str, Any]:
        """Ranks average their pending gradients in the end, so at another world size each takes the old ranks' mean."""
        key, destination = OURS + "gradients", self.gradients.destination()
        gradients: dict[str, Any] = saved.load(key, destination)
        if saved.source.world_size == self._group.size or not self._group.maximum([bool(_per_rank(gradients))])[0]:
            return gradients
        sums: dict[str, torch.Tensor] = {}
        for theirs in saved.of_each_rank():
            for name, gradient in _per_rank(theirs.load(key, destination)).items():
                sums[name] = sums[name] + gradient if name in sums else gradient
        return gradients | {name: total / saved.source.world_size for name, total in sums.items()}

    def _modules(self) -> list[adapters.Module]:
        return [adapter for adapter in self.objects.values() if isinstance(adapter, adapters.Module)]

    def _is_new(self, adapter: adapters.Stateful) -> bool:
        known = self.objects.get(adapter.name)
        if known and known.target is not adapter.target:
            raise UsageError(f"{adapter.name} is already tracked; a resumed run needs a new name for a new object")
        if adapter.name.startswith(OURS):
            raise UsageError(f"cannot track {adapter.name}: names that start with {OURS} are perdure's own")
        return known is None

    def _add_module(self, module: adapters.Module, per_rank: bool) -> None:
        self.wrappers.look_inside(module.target)
        self.gradients.watch_fsdp(module.fsdp_groups)
        self._models.add({f"{module.name}/{key}": p for key, p in module.parameters}, list(module.target.buffers()))
        apart = set(map(id, (p for _, p in module.parameters) if per_rank else self.wrappers.ignored_parameters()))
        self.per_rank_ids |= apart
        if per_rank:
            return
        parameters = {key: parameter for key, parameter in module.parameters if id(parameter) not in apart}
        self._replicated |= {id(parameter): parameter for parameter in parameters.values()}
        if not (self._weights or module.name in self._unclaimed or (self._saved and module.name in self._saved)):
            check_replicated(self._group, module.name, parameters)

    def _compare_settings(self, adapter: adapters.Stateful) -> None:
        now = adapter.settings()
        first = self._settings.setdefault(adapter.name, now)
        for key in now:
            if first.get(key, now[key]) != now[key]:
                change = f"{adapter.name}'s {key} began as {first[key]} and is now set to {now[key]}"
                self._emit(Notice(printable(f"{change}; the saved state wins")))


def _per_rank(gradients: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: gradient for name, gradient in gradients.items() if gradient is not None and not is_dtensor(gradient)}
