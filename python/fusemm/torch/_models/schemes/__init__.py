"""`quantize`: which layers a scheme rounds, and how."""
