"""A conversation in, typed reply events out."""
