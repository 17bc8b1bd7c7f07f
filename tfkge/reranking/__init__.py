"""Re-ranking, explanation and calibration, from path rules, graph features and small MLPs."""
