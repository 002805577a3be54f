"""Numbers about training: means over ranks, meters, validation and the best score."""
