"""The maths, stated once in TensorExpr. With no schedule, each definition compiles and gives the right answer."""
