"""Answers a file of requests, and resumes a run that was cut short."""
