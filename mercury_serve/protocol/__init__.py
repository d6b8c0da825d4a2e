"""Request and reply types, which all of the service may import."""
