"""Admission, rung choice, routing and autoscaling.

This is plain code with an injected clock, and without Ray or torch, so that the simulator can run it too.
"""
