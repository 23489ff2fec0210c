"""What a job is: the shapes that every layer, the client included, agrees on."""
