"""What every layer may use: devices, files, stored records and progress."""
