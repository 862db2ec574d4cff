"""The tuned GPU back end."""
