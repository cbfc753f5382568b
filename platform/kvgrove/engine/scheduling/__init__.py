"""Which tokens run in the next step. It works on integers, with no tensors or clock."""
