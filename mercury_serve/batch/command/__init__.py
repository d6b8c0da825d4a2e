"""The `mercury batch` command, which turns a file of prompts into a file of answers, and can resume."""
