"""Everything that is kept in Redis. No other package knows its keys or its commands.

Each module has functions that return an `Operation`, which `State.run` or `State.run_async` turns into typed records.
The file of the same name in `lua/` has the key layout and the transitions.
"""
