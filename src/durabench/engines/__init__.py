"""The engines, which make crash states, and the one loop that searches those states."""
