"""The patterns in which load reaches the dispatcher, a file for each."""
