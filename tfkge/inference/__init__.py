"""Answers by name, through one pipeline, from a run directory or an export alike."""
