"""The Hessian and Gauss-Newton operators, and measurements on them."""
