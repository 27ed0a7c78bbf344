"""Ways to move rows between ranks. They guard no call and record no gradients."""
