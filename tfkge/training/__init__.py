"""Training: settings, losses, row-sparse optimisers, strategies and the loop."""
