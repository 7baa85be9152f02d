"""The same training in PyTorch and in JAX, for tools/bench_host.py.

Each module has `create_trainers(network, info, inputs, target)`, which returns one function per variant. A call
trains one more epoch, in order, and returns the loss of every step.
"""
