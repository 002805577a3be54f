"""Training state: its format, the memory that holds snapshots, and durable checkpoints."""
