"""One network's state and compiled programs."""
