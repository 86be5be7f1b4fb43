"""Child processes that report their progress, logs and errors to their parent, and never outlive it."""
