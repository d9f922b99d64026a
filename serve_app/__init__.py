"""The OpenAI API and its Ray Serve deployments. Only `deployments` and `launch` import Ray."""
