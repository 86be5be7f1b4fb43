"""Reading checkpoints, plain or compressed, into the kernels' layouts."""
