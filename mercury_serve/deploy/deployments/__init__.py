"""Ray Serve's deployments, and the clients and the router between them."""
