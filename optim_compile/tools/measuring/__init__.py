"""Times steps beside torch's and the memory floor, on real models' parameter shapes."""
