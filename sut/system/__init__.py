"""This machine, and child processes that report to their parent and never outlive it."""
