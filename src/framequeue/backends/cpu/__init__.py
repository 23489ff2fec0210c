"""The CPU backend: the fastest number type that agrees with fp32 on this machine."""
