"""The command line. `commands` reads the options, the modules here do the work, and `render` prints it."""
