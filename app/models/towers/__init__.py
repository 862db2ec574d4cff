"""Vision towers and their projectors. They are transformers' modules, which are slow to import."""
