"""`svface tune`: finds the fastest settings for a machine by trying them."""
