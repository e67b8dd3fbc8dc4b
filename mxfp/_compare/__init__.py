"""`compare`: the error and the speed of recipes and back ends, on real operands."""
