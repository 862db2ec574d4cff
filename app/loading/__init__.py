"""From a hub id or a folder to tensors on a device. Only `hub` and `files` need no torch."""
