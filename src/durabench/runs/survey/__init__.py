"""The survey: what a real job does with no fault, from which the saves that differ are crashed."""
