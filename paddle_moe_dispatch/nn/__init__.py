"""`MoELayer`, its routers and its experts."""
