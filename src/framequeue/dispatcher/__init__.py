"""The role that runs batches, sends webhooks, makes thumbnails and removes old data. It loads no model."""
