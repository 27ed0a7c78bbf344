"""Training across ranks: expert groups, the optimizer and load balancing."""
