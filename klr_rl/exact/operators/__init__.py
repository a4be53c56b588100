"""The Bellman operator and its Jacobian, in NumPy for small models and compiled for large ones."""
