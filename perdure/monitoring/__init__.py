"""Turns the event stream into metrics, progress, the journal, HTTP routes, notifications and terminal output.

`monitor.py` hands each event to the other modules. A new metric goes in `metrics.py`, and a new route in `http.py`.
"""
