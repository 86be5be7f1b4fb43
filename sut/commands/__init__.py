"""Generating and timing without LoadGen, through the same supervised SUT classes as a run."""
