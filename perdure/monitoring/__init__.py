"""Events in; metrics, progress, the journal, HTTP and terminal output out."""
