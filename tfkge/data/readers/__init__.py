"""Readers: a source becomes tables of text, then batches of triples, then integer ids."""
