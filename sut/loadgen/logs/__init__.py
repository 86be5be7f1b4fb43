"""Reading LoadGen's logs, and explaining their verdict."""
