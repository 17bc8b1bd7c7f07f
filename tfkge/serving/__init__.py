"""What a stored model can be asked: its signatures, the arrays they read, and their runtimes."""
