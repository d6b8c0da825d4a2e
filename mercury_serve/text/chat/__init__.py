"""Writes a chat as the prompt that a model's family was trained on."""
