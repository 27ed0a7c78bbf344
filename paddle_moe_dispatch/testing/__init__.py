"""Helpers for demos and tests."""
