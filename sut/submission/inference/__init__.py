"""`suite: inference`: the runs, the rules and the folder tree of MLPerf Inference."""
