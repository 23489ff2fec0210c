"""The role that runs batches: it lists, feeds the workers, and writes the output. It loads no model."""
