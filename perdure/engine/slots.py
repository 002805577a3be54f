"""Which of a rank's slots must be left as they are, and which may take the next snapshot."""

from perdure.engine.link import Link
from perdure.state.snapshot import SLOTS, SnapshotId


class Slots:
    """The *anchor* is the newest snapshot of which every host has given a peer a copy: the job goes back to it
    when a host is lost. All ranks move it at the same boundary, so all of them always have it.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._newest = link.welcome.restored_slot
        self._anchor = self._newest if link.welcome.has_peers else None
        self._next_anchor: int | None = None
        self._uncopied: SnapshotId | None = None

    def free(self, held: set[int]) -> list[int]:
        # Once the ballots are in, every rank has finished the newest snapshot, so older ones are spare.
        return [slot for slot in range(SLOTS) if slot not in (self._newest, self._anchor, self._next_anchor, *held)]

    def await_free(self) -> list[int]:
        """Only a snapshot that cannot be skipped ever has to wait here."""
        while not (free := self.free(self._link.held_slots())):
            self._link.await_slot()
        return free

    def filled(self, slot: int, id: SnapshotId) -> None:
        self._newest, self._uncopied = slot, id

    def advance_anchor(self) -> None:
        """Call this when no rank is waiting for a copy."""
        if self._next_anchor is not None:
            self._anchor, self._next_anchor = self._next_anchor, None

    def copy_newest(self) -> None:
        if self._link.welcome.has_peers and self._uncopied and self._next_anchor is None:
            self._link.copy(self._uncopied)
            self._next_anchor, self._uncopied = self._newest, None
