"""Where things are kept: job records in Redis, bytes in S3 or a folder."""
