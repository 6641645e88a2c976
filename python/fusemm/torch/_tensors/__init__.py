"""Quantized and packed tensors, and the checks of arguments."""
