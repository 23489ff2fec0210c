"""The addresses that callers give: what each kind means, and who may read it."""
