"""Where the workers run: on this host, or on Ray."""
