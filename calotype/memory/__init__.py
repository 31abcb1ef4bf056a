"""What a model needs of a GPU, the plan that makes it fit, and the moving of weights that carries the plan out."""
