"""`make bench`: mercury-mini against llama.cpp and transformers. docs/performance.md has the method."""
