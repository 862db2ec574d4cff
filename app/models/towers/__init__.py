"""Vision towers, in plain PyTorch. Importing those of transformers would add seconds to a start."""
