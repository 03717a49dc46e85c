"""The tuned CPU form of each op: code that writes vector kernels for one shape."""
