"""Decisions as plain functions over plain data: no Ray, no torch, and only an injected clock."""
