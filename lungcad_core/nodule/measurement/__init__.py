"""The size, composition and location of a segmented nodule."""
