"""Chooses between equal forms by timing them on this machine, and saves and loads the choices."""
