"""Bundled models and data. CREDITS.md says where the digits come from."""

from pathlib import Path

DIRECTORY = Path(__file__).parent
MLP_DIGITS = DIRECTORY / "mlp_digits.tflite"
CNN_FASHION = DIRECTORY / "cnn_fashion.tflite"
DIGITS = DIRECTORY / "digits.npz"
