"""The files that commands leave behind, each with the one schema that writes and reads it."""
