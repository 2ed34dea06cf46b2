"""MAP and ML estimates of problems that have no closed form."""
