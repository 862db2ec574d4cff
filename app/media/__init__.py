"""Gets the images of a request, and decodes them. Imported only when a request has one."""
