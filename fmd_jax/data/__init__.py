"""Files and user objects, to and from arrays and frames. Everything here runs on the host."""
