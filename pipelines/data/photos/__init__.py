"""Image files, folders of them, and the lists that name them."""
