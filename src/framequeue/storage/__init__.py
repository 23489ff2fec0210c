"""Files in a folder or in S3: the service's own, and those of batches."""
