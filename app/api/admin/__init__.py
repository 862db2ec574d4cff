"""The routes of --enable-admin, with which a trainer controls the server."""
