"""Selection of a method for each estimator, and the methods that turn solvers into checked estimates."""
