"""What several commands say of the same option."""

DEVICE_HELP = "such as cpu or cuda:1 (default: cuda if available)"
