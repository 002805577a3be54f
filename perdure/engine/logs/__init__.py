"""What `job.log` is given, on its way to files and services that end up with one value a step."""
