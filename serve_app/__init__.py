"""The OpenAI API and its Ray Serve deployments. The routes know nothing of Ray."""
