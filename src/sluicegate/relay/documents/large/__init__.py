"""Reading documents that are too large to build whole."""
