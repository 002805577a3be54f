"""What the daemon and its fork server say to each other."""

from msgspec import Struct

# For each module to import ahead, in order: how the environment differs from the daemon's at that moment.
Preload = dict[str, dict[str, str | None]]


class _Message(Struct, frozen=True, tag=True):
    pass


class Spawn(_Message, frozen=True):
    """Start a worker. The message carries the worker's lifeline."""

    command: list[bytes]
    environment: dict[bytes, bytes]
    warm: bool  # if so, the command is `python -u [-m] script arguments`
    stdout: bytes | None
    stderr: bytes | None
    cpus: list[int] | None


class Sweep(_Message, frozen=True):
    """Kill whatever is left of the last generation."""


class Ready(_Message, frozen=True):
    obstacle: str | None  # why warm starts are impossible


class Spawned(_Message, frozen=True):
    pid: int


class Exited(_Message, frozen=True):
    pid: int
    code: int


class Swept(_Message, frozen=True):
    pass


Request = Spawn | Sweep
Report = Ready | Spawned | Exited | Swept
