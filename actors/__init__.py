"""Ray actors round the workers, their placement, and the executor that drives them."""
