"""The HTTP API as a Ray Serve application: `tailrace.ray_serve:build`."""

from .application import build

__all__ = ["build"]
