"""Drivers from other libraries as adapters. `labfabric wrap` drafts a profile that uses this."""

from .runtime import serve

__all__ = ["serve"]
