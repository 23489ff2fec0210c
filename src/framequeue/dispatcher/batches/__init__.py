"""Running a batch: list its source, feed the workers, and write its output."""
