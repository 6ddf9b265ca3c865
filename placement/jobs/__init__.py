"""Other trainers' jobs: a package for each trainer, and here what they all share."""
