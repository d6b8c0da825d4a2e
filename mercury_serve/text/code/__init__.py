"""Checks the code in an answer while it is being generated. The code is only parsed, and never run."""
