"""From a function on one parameter to C++ or Triton source for a whole table of parameters."""
