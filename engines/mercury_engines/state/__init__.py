"""What the engine knows of each request: its inputs and outputs, and its state between steps."""
