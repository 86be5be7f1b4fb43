"""Engines turn requests into tokens. They know nothing of LoadGen or of SUT classes.

`resolving.resolve_config` decides what will run, and `build.build_engine` loads it.
"""
