"""Launches a study's runs, and the commands that work on runs: `plan`, `ablate` and `export`."""
