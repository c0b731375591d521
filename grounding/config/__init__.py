"""The typed config of a study: its schema, its sections, and reading it from YAML."""
