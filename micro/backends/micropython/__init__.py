"""The kernels for MicroPython, as Python source and as a native module."""
