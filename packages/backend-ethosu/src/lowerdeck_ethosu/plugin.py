"""The hooks. Each imports what it needs, so that loading the plugin costs nothing."""
