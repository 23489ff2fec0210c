"""The shapes that every layer shares, the client included."""
