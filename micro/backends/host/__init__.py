"""Compiles the kernels to host machine code. Only `build` and its imports need numba."""
