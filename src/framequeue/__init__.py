"""A fast, self-hosted job queue for vision models."""
