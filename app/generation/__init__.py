"""The request type that every route and command turns into, and its results."""
