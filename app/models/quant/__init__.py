"""Quantized weights: reading each stored format, rounding while loading, and GPTQ."""
