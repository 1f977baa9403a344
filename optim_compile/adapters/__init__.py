"""The only modules of this folder tree that use private torch APIs."""
