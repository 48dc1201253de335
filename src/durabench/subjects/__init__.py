"""What gets crashed, and the judge that gives each crash state its verdict."""
