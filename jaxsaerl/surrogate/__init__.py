"""Cheap scores for candidates."""
