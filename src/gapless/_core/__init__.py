"""What every layer shares. Nothing here knows of threads or devices."""
