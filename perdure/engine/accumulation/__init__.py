"""`job.accumulated_steps`: a step made of micro-batches, whose gradient is that of the whole global batch."""
