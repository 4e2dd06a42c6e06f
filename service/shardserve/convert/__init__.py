"""Conversion of other formats to TFRecord, and export of TFRecord to others."""
