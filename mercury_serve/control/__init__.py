"""Decisions as plain functions over plain data: no Ray, no torch, no clock."""
