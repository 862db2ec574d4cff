"""Text in and out: everything between strings and token ids."""
