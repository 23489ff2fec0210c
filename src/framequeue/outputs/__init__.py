"""The files of a batch's output: its manifest, its hold, and the parts that have its rows."""
