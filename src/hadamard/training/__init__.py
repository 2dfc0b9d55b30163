"""The training driver, which every backend shares."""
