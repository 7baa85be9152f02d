"""Code generation from the kernels: for the host, for C and for MicroPython."""
