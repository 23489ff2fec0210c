"""Still pictures: a module for each library that decodes them."""
