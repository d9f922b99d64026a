"""A conversation as a prompt: its images, its reasoning and the form of its answer."""
