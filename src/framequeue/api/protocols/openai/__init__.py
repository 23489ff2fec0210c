"""OpenAI's protocol, as a translation into jobs."""
