"""One engine on its own thread, with the controller and the text rules plugged in."""
