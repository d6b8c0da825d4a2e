"""`make bench`: mercury-mini against OpenVINO and llama.cpp. docs/benchmarks/README.md has the method."""
