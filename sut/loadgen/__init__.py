"""LoadGen's settings, the queries that it issues under them, and its logs."""
