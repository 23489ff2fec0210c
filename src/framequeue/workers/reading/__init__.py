"""Fetching and decoding a job's inputs."""
