"""From a Schedule to a Plan: buffers and their offsets, CUDA graphs' stretches, and the peak."""
