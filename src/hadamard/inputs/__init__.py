"""Validates the caller's data and loads it onto a backend. Other packages assume valid data."""
