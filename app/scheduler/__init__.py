"""Decides what each step computes. Pure: no I/O, no clock, no tensors."""
