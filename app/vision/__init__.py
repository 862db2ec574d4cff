"""Turns a decoded image into pixels and placeholders, as each family's processor does."""
