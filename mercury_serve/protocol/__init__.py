"""The types that cross a boundary: HTTP bodies, responses, and messages between a gateway and a replica."""
