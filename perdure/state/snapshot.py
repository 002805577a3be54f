"""The names by which processes speak of a snapshot."""

from typing import NamedTuple

from msgspec import Struct

from perdure.events import Tier

# One being written, the newest whole one, and two that checkpoints may hold while the disk is slow.
SLOTS = 4


class SnapshotId(Struct, frozen=True, order=True):
    """A step can be trained twice, so a state is known by who made it and where in the loops."""

    generation: int
    boundary: int
    step: int


class Slot(NamedTuple):
    """The descriptors of the two memory files that hold one rank's share of one snapshot."""

    replicated: int  # this rank's slice of what all ranks have in common
    own: int


class Share(Struct, frozen=True):
    """One rank's word that its part of a snapshot is in one of its slots."""

    id: SnapshotId
    slot: int
    stall: float
    durable: bool = False
    names: tuple[str, ...] = ()


class Source(Struct, frozen=True):
    """The files from which one rank restores."""

    id: SnapshotId
    tier: Tier
    world_size: int  # of the group that saved it
    own: bytes
    replicated: list[bytes]
