"""Reads each quantized format, and quantizes while loading."""
