"""Finds or builds the native libraries.

`modules` lists them, `recipe` gives their compiler commands, `workspace` runs those with ninja, and
`cache` keeps the results.

`paddle.utils.cpp_extension.load` is not used: processes that start together share its build folder,
it misses edits to headers, and it needs cuBLAS's headers and an nvcc that is not a wrapper script.
"""
