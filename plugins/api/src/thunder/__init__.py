"""import thunder: the public API and the command line."""
