"""Other libraries' trainers, run inside the loops of a `Job`."""
