"""What a branch has done to the gate itself. Both versions of its files are read as text, and none is run."""
