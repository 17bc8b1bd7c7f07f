"""Runs steps on the cores of one machine, on replicas, or with parameter servers."""
