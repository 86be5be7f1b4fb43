"""`sut tune`: the highest rate at which a run is VALID."""
