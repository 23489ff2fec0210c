"""Text from pictures, written once for every family: `caption` and `score`."""
