"""`perdure drill`: showing that a script resumes exactly, or where it does not."""
