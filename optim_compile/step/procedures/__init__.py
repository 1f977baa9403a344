"""The parts of Muon and L-BFGS, which are more than a rule on one parameter."""
