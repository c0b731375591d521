"""Errors, logging, progress and file helpers, which all four packages use."""
