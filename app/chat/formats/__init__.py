"""How models write thoughts and calls. Each syntax is read, written and enforced from one entry."""
