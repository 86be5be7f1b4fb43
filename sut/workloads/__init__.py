"""What a run answers: benchmarks, datasets and prompts, with the model and the stop rules."""
