"""What every layer uses: errors, safe writes, progress, and conversion to numpy."""
