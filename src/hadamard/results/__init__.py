"""`History`, `Report` and their plots."""
