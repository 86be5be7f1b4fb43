"""The Triton kernels. `gpu` and `metadata` import no Triton, so they work where it is missing."""
