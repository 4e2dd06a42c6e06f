"""File formats: TFRecord framing, compression and Example."""
