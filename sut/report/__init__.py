"""What people see: progress and summaries."""
