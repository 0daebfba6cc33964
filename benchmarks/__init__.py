"""Measures Lowerdeck beside its peers. Run it with `./dev bench` or `./dev figures`."""
