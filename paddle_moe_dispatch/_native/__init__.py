"""The compiled library: its build, and a typed wrapper for each of its functions."""
