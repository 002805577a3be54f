"""Which of a rank's slots must be left as they are, and which may take the next snapshot."""

from perdure.engine.link import Link
from perdure.state.snapshot import SLOTS, SnapshotId


class Slots:
    """The *anchor* is the newest snapshot that is known to be sound, and of which every host has given a peer a copy.

    The job goes back to it when a host is lost or newer ones prove bad. All ranks move it at the same boundary, so
    all of them always have it.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._newest = self._anchor = link.welcome.restored_slot
        self._next_anchor: int | None = None
        self._overtaken = False  # the anchor is newer than the next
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
            self._anchor = self._anchor if self._overtaken else self._next_anchor
            self._next_anchor, self._overtaken = None, False

    def anchor_newest(self) -> None:
        """For one that needs neither examining nor copying."""
        if self._link.keeps_anchor:
            self._anchor, self._overtaken = self._newest, self._next_anchor is not None

    def copy_newest(self) -> None:
        if self._link.keeps_anchor and self._uncopied and self._next_anchor is None:
            self._link.copy(self._uncopied)
            self._next_anchor, self._uncopied = self._newest, None
