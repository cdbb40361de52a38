"""Stand-ins for K-EXAONE, and a reference in torch."""
