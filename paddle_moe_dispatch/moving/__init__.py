"""Moves experts between ranks, in the middle of training."""
