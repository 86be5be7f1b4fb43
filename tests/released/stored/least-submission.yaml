submitter: Example
division: open
benchmark: llama3.1-8b
