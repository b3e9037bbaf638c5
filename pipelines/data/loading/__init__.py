"""The data loaders: sample order, augmentation and decoding."""
