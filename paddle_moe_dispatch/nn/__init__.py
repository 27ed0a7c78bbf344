"""`MoELayer`, and what trains, stores and balances a model made of it."""
