"""Our kernels and exchange inside PaddleFormers 1.2.0's models. None of this imports it."""
