"""The eager torch back end, which is also the reference for all the others."""
