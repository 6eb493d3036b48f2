"""What every layer may use: arrays and checks, stored files, processes and progress."""
