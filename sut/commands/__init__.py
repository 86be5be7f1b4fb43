"""Each command's public function, with the job that it runs and any search of its own."""
