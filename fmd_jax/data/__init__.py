"""Files and user objects, to and from arrays and frames, on the host. It guesses nothing about meaning."""
