"""A fleet under a trace. Hardware is modelled; the controller, router and autoscaler are the real ones."""
