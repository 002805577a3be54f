"""`--notify`: `notifier.py` chooses what to tell and when, and `receivers.py` delivers it."""

from perdure.monitoring.notify.notifier import Notifier
from perdure.monitoring.notify.receivers import receivers

__all__ = ["Notifier", "receivers"]
