"""What every route shares: the server, access, limits, errors, event streams and logs."""
