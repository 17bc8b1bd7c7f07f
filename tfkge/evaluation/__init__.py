"""Ranking, metrics and graph statistics. Nothing here needs TensorFlow."""
