"""One supervised SUT: checking its inputs, loading it, sending it queries and scoring its answers."""
