"""The run directory, its lock, its record of launches, and the files in it that several packages use."""
