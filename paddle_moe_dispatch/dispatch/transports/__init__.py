"""Ways to move rows between ranks. They check nothing and record no gradients."""
