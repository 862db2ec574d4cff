"""Model code: what a family's config means, and the layers that run it."""
