"""The stepwise schedule (one launch per stage) and the persistent one (one block per network).

These are the defaults under `precision="full"`, because they have been validated on a GPU.
"""
