"""The expert-parallel exchange: `Dispatcher`, its handle and its backward pass."""
