"""The device side: workers own the tensors and carry out plans."""
