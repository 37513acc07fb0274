"""Adapters for other control systems. Each is run as a module, and a profile names its values."""
