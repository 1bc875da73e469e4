"""Watching a Linen program run. Apart from `launch`, this runs inside the user's own interpreter."""
