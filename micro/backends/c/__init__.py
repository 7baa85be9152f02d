"""Translates the kernels to C, and cross-compiles them."""
