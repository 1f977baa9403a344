"""The foreach lowerings that `install` gives Inductor."""
