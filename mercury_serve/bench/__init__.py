"""The load generator, evaluation and the simulator."""
