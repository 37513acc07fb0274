"""Simulators as devices. Each module has an engine, and describes it for `labfabric wrap`."""
