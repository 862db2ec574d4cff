"""One rank's process: it runs the steps that the front process plans."""
