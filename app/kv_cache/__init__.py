"""The paged key/value cache. Only `storage` holds tensors; the rest counts blocks."""
