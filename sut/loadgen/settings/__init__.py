"""LoadGen's settings, and the queries that it will issue under them."""
