"""An idiomatic, tuned implementation of each workload for each library."""
