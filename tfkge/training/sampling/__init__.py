"""The input pipeline: queries, negative samples, implied facts and teacher scores."""
