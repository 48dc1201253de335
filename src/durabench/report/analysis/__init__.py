"""Works out what the results show. Nothing here lays out a page."""
