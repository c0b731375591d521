"""The sections of a config, each with the checks that need no other section."""
