"""A file of prompts to a file of answers, resumable after any kill."""
