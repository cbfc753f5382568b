"""The back end for CUDA GPUs, written in Triton."""
