"""Uploaded files and their jobs, in a database that gateways may share."""
