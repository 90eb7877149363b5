"""Reading DICOM images and masks."""
