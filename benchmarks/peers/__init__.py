"""`make bench`: mercury-mini against llama.cpp and transformers. docs/benchmarks/README.md has the method."""
