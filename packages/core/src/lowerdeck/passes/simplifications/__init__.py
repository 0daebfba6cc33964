"""The rewrites of the `simplify` pass, which make a graph simpler for every target."""
