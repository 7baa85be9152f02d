"""One file for each operator family: its import, its gradient, and its float and int8 lowering."""

# Importing a family registers its operators.
from micro.ops import activations, convolution, dense, elementwise, movement, pooling, recurrent, reductions  # noqa: F401
from micro.ops.importer import IMPORTERS, import_model

__all__ = ["IMPORTERS", "import_model"]
