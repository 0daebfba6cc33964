"""Turns planned calls into the text of the folder."""
