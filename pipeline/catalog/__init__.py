"""From YAML to stage objects, keeping the file and line of every value."""
