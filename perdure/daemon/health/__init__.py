"""Failures that do not crash: hangs and stragglers. Also the deaths that do not say why."""
