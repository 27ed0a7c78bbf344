"""The expert-parallel exchange over `paddle.distributed`."""
