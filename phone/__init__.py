"""Runs a `.pte` as an app does: through C++'s `Module`, with the settings of the phones' builds."""
