"""Trained heads that draft tokens from a model's hidden states."""
