"""Finds or builds the operator library.

`paddle.utils.cpp_extension.load` is not used: processes that start together share its build folder,
it misses edits to headers, and it needs cuBLAS's headers and an nvcc that is not a wrapper script.
"""
