"""The parts of a layer. Each takes a batch of tokens, and gives this rank's term of its output."""
