"""Reading a checkpoint's files into layers, encoders, VAEs and solvers."""
