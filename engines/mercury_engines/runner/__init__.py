"""Runs forward passes for the step loop and for a draft model: lays them out, samples and commits."""
