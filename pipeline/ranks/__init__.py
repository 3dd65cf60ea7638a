"""Running one piece of work on several ranks: started here, or by torchrun or srun."""
