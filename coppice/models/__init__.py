"""The target decoder and the DFlash drafter. Models see rows and a batch, never a request."""
