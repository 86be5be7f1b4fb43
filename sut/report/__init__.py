"""What people see: progress, summaries in the terminal, and pages."""
