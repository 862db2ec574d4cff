"""From a hub id or a folder to tensors on a device.

The front process uses `hub`, `files` and `fingerprint`, which need no torch.
"""
