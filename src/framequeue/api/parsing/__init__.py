"""Reading request bodies: JSON, msgpack, forms and the files in them."""
