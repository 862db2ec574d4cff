"""Tailrace, an inference server for language models."""
