"""A job in a watched child process, so that a hang or a crash ends with its cause."""
