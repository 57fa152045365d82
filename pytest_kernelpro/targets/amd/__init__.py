"""AMD's CDNA GPUs."""
