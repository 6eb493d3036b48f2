"""The forms that a task is stored in: class folders, tables, repositories and arrays."""
