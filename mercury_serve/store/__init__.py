"""The database of files, batch jobs and stored responses, which gateways may share."""
