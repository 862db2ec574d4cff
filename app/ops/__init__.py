"""Every matmul, norm, attention and draw: a plain reference, and tuned back ends."""
