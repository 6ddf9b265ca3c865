"""Finding the changes that bring a plan or a job within its budgets."""
