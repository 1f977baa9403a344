"""`explain`: why a step broke, recompiled or stayed slow."""
