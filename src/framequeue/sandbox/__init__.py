"""Child processes that can be killed when they hang, and the decoder that runs in one."""
