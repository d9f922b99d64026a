"""What passes between the engine and the workers. It is plain Python data, with no tensors."""
