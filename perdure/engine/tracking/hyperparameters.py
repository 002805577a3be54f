"""Finds the hyperparameters that a resumed script sets anew, and reports or applies them (`--on-changed-settings`)."""

import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from perdure.engine.tracking import adapters, new_settings
from perdure.engine.tracking.adapters import Stateful, schedules
from perdure.engine.tracking.new_settings import AsBuilt, number_in
from perdure.errors import shortened
from perdure.events import Emit, Notice, SettingsChanged, printable

Settings = dict[str, str]

_FUNCTIONS = ":functions"  # ends the key of a digest of a scheduler's functions, which no state holds
_BEFORE = ":before"  # ends the key of the values that an assignment after `job.track` replaced
_MAX_SUMMARY = 2000


class Hyperparameters:
    """Remembers the hyperparameters that the run first set, and compares a resumed script's with them."""

    def __init__(self, emit: Emit, applies: bool) -> None:
        # As first set, or last applied: under "NAME" if before `job.track`, or "LOOP/NAME" if before that loop.
        self.first: dict[str, Settings] = {}
        self._emit = emit
        self._may_apply = applies
        self._applies = False  # in this generation
        self._last_seen: dict[str, Settings] = {}
        self._ids: dict[str, int] = {}  # the ids of the objects that `_last_seen` was read from
        # What is to be applied is kept, since a survivor may go back to a state from before it was.
        self._built: dict[str, AsBuilt] = {}
        self._assigned: dict[tuple[str, str], dict[str, tuple[str, Any]]] = {}  # after `job.track`: from and to

    def resume_from(self, first: dict[str, Settings], by_choice: bool) -> None:
        """Nothing is applied after a mere failure, or a value such as a time stamp would make that change the run."""
        self.first, self._applies = first, self._may_apply and by_choice

    def before_restore(self, adapter: Stateful) -> None:
        """Take note of an object as the script has made it. Call it in `job.track`."""
        now = _as_text(adapter.settings())
        first = self.first.setdefault(adapter.name, now)
        functions = "" if adapter.scheduled is None else schedules.describe(adapter.target)
        if functions:
            self.first.setdefault(adapter.name + _FUNCTIONS, {"": functions})
        if self._may_apply:
            self._built[adapter.name] = AsBuilt.of(adapter, functions)
        for key in () if self._applies else now:
            if first.get(key, now[key]) != now[key]:
                self._announce(f"{adapter.name}'s {key} began as {first[key]} and is now set to {now[key]}")

    def after_early_restore(self, adapter: Stateful) -> None:
        """Let the rest of the script's set-up see the new settings, since it may build other objects from them."""
        if self._applies and (built := self._built.get(adapter.name)):
            if isinstance(adapter, adapters.Optimizer):
                new_settings.prepare_for_a_scheduler(adapter, built, self._changed(adapter.name))
            elif isinstance(adapter, adapters.Value):
                self._apply_to_values(adapter)

    def remember(self, objects: Iterable[Stateful]) -> None:
        """Note the present settings, so that `before_loop` can tell which ones the script has assigned since."""
        for adapter in objects:
            self._last_seen[adapter.name], self._ids[adapter.name] = _as_text(adapter.settings()), id(adapter.target)

    def before_loop(self, loop: str, objects: Collection[Stateful], *, to_be_restored: bool) -> None:
        """Record the settings assigned before `loop`. If a restore is about to override them, find the new ones."""
        # A script that repeats a structural change makes new objects, and a new scheduler sets its optimizer's
        # learning rate. Neither means that the user has changed a setting.
        new = [adapter for adapter in objects if self._ids.get(adapter.name) != id(adapter.target)]
        made_anew = {id(target) for adapter in new for target in (adapter.target, adapter.scheduled)}
        for adapter in objects:
            now, key = _as_text(values := adapter.settings()), f"{loop}/{adapter.name}"
            last = self._last_seen.get(adapter.name, now)
            assigned = {name: value for name, value in now.items() if last.get(name, value) != value}
            if not to_be_restored:
                if assigned:
                    self.first[key], self.first[key + _BEFORE] = assigned, {name: last[name] for name in assigned}
                continue
            # A resumed script also reruns the code before each earlier loop, so the values set there are not new.
            places = [place for place in self.first if place.endswith(f"/{adapter.name}")]
            for name, value in assigned.items():
                earlier = [place for place in places if name in self.first[place]]
                if any(self._repeats(place, name, last[name], value) for place in earlier):
                    continue
                if not earlier and id(adapter.target) in made_anew:
                    continue
                change = f"{adapter.name}'s {name} was saved as {last[name]}, and is set to {value} after track"
                if isinstance(adapter, adapters.Value):  # that may be state, such as a count of starts
                    self._announce(change, may_apply=False)
                elif self._applies:
                    self._assigned.setdefault((loop, adapter.name), {})[name] = last[name], values[name]
                else:
                    self._announce(change)

    def apply(self, objects: Collection[Stateful], step: int) -> bool:
        """Put the script's new settings into the restored objects, and return whether there were any."""
        if not self._applies:
            return False
        objects = [each for each in objects if (built := self._built.get(each.name)) and built.is_of(each)]
        changes = [text for each in objects if isinstance(each, adapters.Value) for text in self._record_values(each)]
        for optimizer in (each for each in objects if isinstance(each, adapters.Optimizer)):
            changes += self._apply_to_optimizer(optimizer, [each for each in objects if each.schedules(optimizer)])
        for adapter in objects:
            changes += self._apply_assigned(adapter)
        if changes:
            summary = f"from step {step:,} on, the script's new settings hold: {'; '.join(changes)}"
            self._emit(SettingsChanged(step, printable(shortened(summary, _MAX_SUMMARY))))
        return bool(changes)

    def _repeats(self, place: str, key: str, old: str, new: str) -> bool:
        """Whether the script assigns what it once did at `place`: the same value or, as by `*=`, the same multiple."""
        then = self.first[place][key]
        with suppress(KeyError, ValueError, ZeroDivisionError):
            factor = number_in(then) / number_in(self.first[place + _BEFORE][key])
            return new == then or math.isclose(number_in(new), number_in(old) * factor)
        return new == then

    def _changed(self, name: str) -> dict[str, Any]:
        """The settings that the script has given an object, and that differ from the run's."""
        first, now = self.first.get(name, {}), self._built[name].settings
        return {key: value for key, value in now.items() if first.get(key, repr(value)) != repr(value)}

    def _record(self, name: str, applied: dict[str, Any]) -> list[str]:
        first = self.first.get(name, {})
        self.first[name] = first | _as_text(applied)
        return [f"{name}'s {key} goes from {first[key]} to {value!r}" for key, value in applied.items()]

    def _apply_to_values(self, adapter: Stateful) -> dict[str, Any]:
        """A container may hold state too, so only the values that training has left alone are taken for settings."""
        first, saved = self.first.get(adapter.name, {}), _as_text(adapter.settings())
        new = {key: value for key, value in self._changed(adapter.name).items() if saved.get(key) == first[key]}
        adapter.change_settings(new)
        return new

    def _record_values(self, adapter: Stateful) -> list[str]:
        applied = self._apply_to_values(adapter)
        for key in self._changed(adapter.name).keys() - applied.keys():
            self._announce(f"{adapter.name}'s {key} is set anew, but training has changed it", may_apply=False)
        return self._record(adapter.name, applied)

    def _apply_to_optimizer(self, optimizer: adapters.Optimizer, schedulers: list[Stateful]) -> list[str]:
        changed = {each.name: self._changed(each.name) for each in (optimizer, *schedulers)}
        functions = {each.name + _FUNCTIONS: {"": self._built[each.name].functions} for each in schedulers}
        rewritten = [key.removesuffix(_FUNCTIONS) for key, now in functions.items() if self.first.get(key, now) != now]
        if not any(changed.values()) and not rewritten:
            return []
        first, saved = self.first.get(optimizer.name, {}), _as_text(optimizer.settings())
        for key in [key for key in changed[optimizer.name] if not (schedulers and new_settings.is_a_rate(key))]:
            if saved.get(key) != first[key] or (
                new_settings.is_a_rate(key) and new_settings.has_a_scheduler(optimizer)
            ):
                del changed[optimizer.name][key]
                why = "training has changed it (assign it after job.track, or track its scheduler)"
                self._announce(f"{optimizer.name}'s {key} is set anew, but {why}", may_apply=False)
        new_settings.apply(optimizer, schedulers, self._built, changed, first)
        self.first |= functions
        changes = [text for name, applied in changed.items() for text in self._record(name, applied)]
        changes += [f"{name} has a new function" for name in rewritten]
        rates = ", ".join(f"{float(group['lr']):.6g}" for group in optimizer.target.param_groups if "lr" in group)
        return changes + [f"that makes {optimizer.name}'s learning rate {rates}"] * bool(schedulers)

    def _apply_assigned(self, adapter: Stateful) -> list[str]:
        changes = []
        for loop, name in (key for key in self._assigned if key[1] == adapter.name):
            place, assigned = f"{loop}/{name}", self._assigned[loop, name]
            known = self.first.setdefault(place, {})
            new = {key: value for key, (_, value) in assigned.items() if known.get(key) != repr(value)}
            adapter.change_settings(new)
            known |= _as_text(new)
            self.first.setdefault(place + _BEFORE, {}).update({key: assigned[key][0] for key in new})
            changes += [f"{name}'s {key} is set to {value!r}" for key, value in new.items()]
        return changes

    def _announce(self, change: str, *, may_apply: bool = True) -> None:
        remedy = (
            " until the next launch or roll-back"
            if self._may_apply
            else ", unless you give --on-changed-settings=apply"
        )
        advice = remedy * may_apply
        self._emit(Notice(printable(f"{change}; the saved state wins{advice}")))


def _as_text(settings: dict[str, Any]) -> Settings:
    return {key: repr(value) for key, value in settings.items()}
