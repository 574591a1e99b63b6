"""Reading images: from files, Pillow images and arrays to uint8 pixels of one size."""
