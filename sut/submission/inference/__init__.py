"""The submission's folder tree, and the documents and source in it."""
