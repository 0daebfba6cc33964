"""Makes a step of a streaming model cheap: no unused outputs, and no copies of the history."""
