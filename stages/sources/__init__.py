"""What the reader of any file format is built from, whether it lives in `fetch`, in a field or in a plugin."""
