"""From a request to its answers, over any fleet and with no HTTP."""
