"""AnyFlow FAR: Wan's backbone generating chunk after chunk, each reading the earlier ones from pages."""
