"""Where results are kept: the database, shared folders and frozen files."""
