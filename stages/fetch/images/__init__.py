"""From files that each hold an image to rows: naming and pairing them, cutting them into tiles, and padding those."""
