"""Other trainers' job files, read as plans. Each trainer has a file."""
