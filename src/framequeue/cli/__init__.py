"""The command line: `commands` reads it, and the modules here do the work."""
