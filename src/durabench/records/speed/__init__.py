"""Which times differ. A run asks this to choose its next round, and a report to rank."""
