"""Videos and animations: when each frame appears, and how to decode only the chosen ones."""
