"""From photos or crops to a training set: aligning, cleaning, packing and inspecting."""
