"""`framequeue serve`: its supervisor, its private Valkey, its data folder, and the programs that it installs."""
