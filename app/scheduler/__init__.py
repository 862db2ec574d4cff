"""Decides what each step computes, and drives the workers through the steps."""
