"""How processes that share a model pass tensors: shared memory, the ways between ranks, and the trial of those."""
