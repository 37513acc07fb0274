"""Drive the instruments of a Labfabric facility from Python."""
