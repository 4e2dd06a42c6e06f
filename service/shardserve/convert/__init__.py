"""Other formats to TFRecord, and back."""
