"""One run: checking its inputs, loading the SUT, LoadGen's test and the scores."""
