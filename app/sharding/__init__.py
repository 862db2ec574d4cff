"""Splits a model's layers across ranks."""
