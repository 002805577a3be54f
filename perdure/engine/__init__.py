"""The part of perdure that runs inside each worker."""
