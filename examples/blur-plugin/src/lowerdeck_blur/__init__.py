"""An example of a plugin that teaches an existing target a custom operator."""
