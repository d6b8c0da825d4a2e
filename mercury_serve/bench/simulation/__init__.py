"""Simulates a fleet serving a trace, with modelled hardware and the real controller, router and autoscaler."""
