"""Calls on one device. They know nothing of process groups."""
