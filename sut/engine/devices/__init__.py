"""What each device can do, how much memory it has, and which kernels it runs."""
