"""What the tests share. They take `paddle` from here, so that it is loaded in a safe order."""

# isort: skip_file
import zlib  # noqa: F401 (Paddle 2.6 exports its own, which breaks these two if they come later)
import numpy.random  # noqa: F401

import paddle as paddle
