"""The torch back end. Its eager operations are also the reference for all the others."""
