"""`MoELayer` and `FusedMoE`, their routers and their experts."""
