"""One per host: launches the workers, watches them, and decides what a failure means."""
