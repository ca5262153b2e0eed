"""Everything that knows Lightning, but for the data module."""
