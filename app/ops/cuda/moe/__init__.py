"""A mixture of experts in five kernels: router, top-k, two grouped matmuls, and the sum."""
