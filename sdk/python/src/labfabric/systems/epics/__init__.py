"""EPICS: Channel Access through caproto, and PV Access through p4p. A name is a PV's."""
