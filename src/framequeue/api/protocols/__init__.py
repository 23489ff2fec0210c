"""Other servers' protocols, as translations into jobs."""
