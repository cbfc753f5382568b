"""The matmuls of the Triton back end: linear layers, the logits and experts."""
