"""What the command line does: files in, a workdir out."""
