"""Everything that a snapshot holds: the objects that the script tracks, and perdure's own records."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from perdure.engine import adapters, rng
from perdure.engine.feeds import Feed, FeedState
from perdure.engine.gradients import Gradients
from perdure.engine.group import Group
from perdure.engine.position import Position
from perdure.engine.replicas import Wrappers, check_replicated
from perdure.errors import UsageError
from perdure.events import Emit, Notice, Resumed, printable
from perdure.state.saved import SavedState

_OURS = "perdure/"


@dataclass(frozen=True)
class PerRank:
    """Tells `job.track` that a module's parameters differ from rank to rank on purpose."""

    target: Any


class Tracked:
    def __init__(self, group: Group, saved: SavedState | None, emit: Emit) -> None:
        self.position = msgspec.convert(saved.load(_OURS + "position"), Position) if saved else Position()
        self.gradients = Gradients()
        self.wrappers = Wrappers()
        self._group = group
        self._emit = emit
        self._saved = saved  # until the script is back where that was captured
        self._objects: dict[str, adapters.Stateful] = {}
        self._unclaimed: dict[str, Any] = {}
        self._replicated: dict[int, torch.Tensor] = {}
        self._model_memory: set[int] = set()
        self._feeds: dict[str, Feed] = {}
        self._saved_feeds: dict[str, FeedState] = saved.load(_OURS + "feeds") if saved else {}
        self._settings: dict[str, dict[str, str]] = saved.load(_OURS + "settings") if saved else {}
        self._rng_at_epoch: dict[str, Any] | None = saved.load(_OURS + "rng_at_epoch") if saved else None

    @property
    def replaying(self) -> bool:
        """Whether a resumed script is still passing code that ran before."""
        return self._saved is not None

    def add(self, objects: Mapping[str, Any]) -> None:
        added = []
        for name, target in objects.items():
            per_rank = isinstance(target, PerRank)
            for adapter in adapters.adapt(name, target.target if per_rank else target, self._model_memory):
                if self._is_new(adapter):
                    added.append((adapter, per_rank))
        added.sort(key=lambda entry: not isinstance(entry[0], adapters.Module))  # their misfits say the most
        for adapter, per_rank in added:
            self._objects[adapter.name] = adapter
            if isinstance(adapter, adapters.Module):
                self._add_module(adapter, per_rank)
            elif isinstance(adapter, adapters.Optimizer):
                self.gradients.watch(adapter)
        self.wrappers.settle()
        for adapter, _ in added:
            self._compare_settings(adapter)
            if adapter.name in self._unclaimed:
                adapter.restore(self._unclaimed.pop(adapter.name))
            elif self._saved and adapter.name in self._saved:
                self._restore(adapter, self._saved)
            elif self._saved:
                self._emit(Notice(f"{adapter.name} is not in the saved state, and starts as the script made it"))

    def use_feed(self, key: str, feed: Feed) -> None:
        self._feeds[key] = feed

    def take_saved_feed(self, key: str) -> FeedState | None:
        return self._saved_feeds.pop(key, None)

    def begin_epoch(self) -> None:
        """Code atop an epoch runs again after a resume, and must draw the numbers that it drew before."""
        if not self.replaying:
            self._rng_at_epoch = rng.get_state(self._group.device)
        elif self._rng_at_epoch:
            rng.set_state(self._rng_at_epoch, self._group.device)

    def arrive(self) -> None:
        """The script is at the point of capture. Undo whatever it did on the way here."""
        saved, self._saved = self._saved, None
        if saved is None:
            return
        modes = saved.load(_OURS + "modes")
        for name in saved:
            if adapter := self._objects.get(name):
                self._restore(adapter, saved)
                if isinstance(adapter, adapters.Module):
                    adapter.restore_modes(modes.get(name, {}))
            elif not name.startswith(_OURS):
                self._unclaimed[name] = saved.load(name)
                self._emit(Notice(f"{name} was saved but is not tracked now; it is kept until it is"))
        self.gradients.restore(saved.load(_OURS + "gradients"))
        self.wrappers.restore(saved.load(_OURS + "ddp"))
        source, device = saved.source, self._group.device
        if self._group.rank < source.world_size:
            rng.set_state(saved.load(_OURS + "rng"), device)
        else:  # an added rank must not repeat rank 0's numbers
            rng.set_state(saved.load(_OURS + "rng"), rng.CPU)
            rng.seed_all(rng.derive(int(torch.randint(1 << 62, (), device="cpu")), self._group.rank), device)
        self._group.barrier()
        self._emit(Resumed(source.id.step, source.tier, None))

    def state(self) -> dict[str, Any]:
        modules = (adapter for adapter in self._objects.values() if isinstance(adapter, adapters.Module))
        ours = {
            "position": msgspec.to_builtins(self.position),
            "rng": rng.get_state(self._group.device),
            "rng_at_epoch": self._rng_at_epoch,
            "feeds": {key: feed.state() for key, feed in self._feeds.items()} | self._saved_feeds,
            "gradients": self.gradients.state(),
            "modes": {module.name: module.changed_modes() for module in modules},
            "ddp": self.wrappers.state(),
            "settings": self._settings,
        }
        # Modules first: a tensor that is reachable in two ways is stored under the first key that leads to it.
        objects = sorted(self._objects.values(), key=lambda adapter: not isinstance(adapter, adapters.Module))
        theirs = {adapter.name: adapter.state() for adapter in objects}
        return theirs | self._unclaimed | {_OURS + key: value for key, value in ours.items()}

    def replicated_ids(self) -> set[int]:
        """The tensors that all ranks have in common: the modules' parameters, and optimizers' state for them."""
        ids = set(self._replicated)
        for adapter in self._objects.values():
            if isinstance(adapter, adapters.Optimizer):
                for parameter, state in adapter.target.state.items():
                    if id(parameter) in self._replicated:
                        ids.update(id(value) for value in state.values() if isinstance(value, torch.Tensor))
        return ids

    def _is_new(self, adapter: adapters.Stateful) -> bool:
        known = self._objects.get(adapter.name)
        if known and known.target is not adapter.target:
            raise UsageError(f"{adapter.name} is already tracked; a resumed run needs a new name for a new object")
        if adapter.name.startswith(_OURS):
            raise UsageError(f"cannot track {adapter.name}: names that start with {_OURS} are perdure's own")
        return known is None

    def _add_module(self, module: adapters.Module, per_rank: bool) -> None:
        self.wrappers.look_inside(module.target)
        tensors = (*module.target.parameters(), *module.target.buffers())
        self._model_memory.update(t.data_ptr() for t in tensors if type(t) in (torch.Tensor, torch.nn.Parameter))
        if per_rank:
            return
        ignored = set(map(id, self.wrappers.ignored_parameters()))
        parameters = {key: parameter for key, parameter in module.parameters if id(parameter) not in ignored}
        self._replicated |= {id(parameter): parameter for parameter in parameters.values()}
        if not (module.name in self._unclaimed or (self._saved and module.name in self._saved)):
            check_replicated(self._group, module.name, parameters)

    def _restore(self, adapter: adapters.Stateful, saved: SavedState) -> None:
        copies_at_once = isinstance(adapter, adapters.Module) and not adapter.has_extra_state()
        adapter.restore(saved.borrow(adapter.name) if copies_at_once else saved.load(adapter.name))

    def _compare_settings(self, adapter: adapters.Stateful) -> None:
        now = adapter.settings()
        first = self._settings.setdefault(adapter.name, now)
        for key in now:
            if first.get(key, now[key]) != now[key]:
                change = f"{adapter.name}'s {key} began as {first[key]} and is now set to {now[key]}"
                self._emit(Notice(printable(f"{change}; the saved state wins")))
