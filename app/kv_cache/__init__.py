"""Who holds which block of the paged cache. The tensors are in the workers."""
