"""The transformers engine, for the models and decodings that the native engine lacks."""
